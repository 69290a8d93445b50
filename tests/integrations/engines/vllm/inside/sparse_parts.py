"""What vLLM's DeepSeek-V4 and MiniMax-M3 need in order to run without TileLang and CuTe, and on a CPU."""

import functools
import sys
from unittest import mock

import torch
from tests.integrations.engines import states
from torch.nn.functional import rms_norm

ON_GPU = torch.cuda.is_available()


class NoExperts(torch.nn.Module):
    use_native_mega_moe = False

    def __init__(self, *args, **keywords):
        super().__init__()
        self.n_redundant_experts = 0


def _plain_layer(layer, x, positions, *args, **keywords):
    """With the checkpoint's hyper-connections, all streams hold the same."""
    x = x if x.ndim == 2 else x[:, 0]
    x = x + layer.attn(positions, layer.attn_norm(x), None)
    return x[:, None].repeat(1, layer.hc_mult, 1), None, None, None


def _normed(x, weight, eps):
    return rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def _rotated_back(o, positions, table, *, n_groups, **sizes):
    cos, sin = table[positions][:, None].chunk(2, -1)
    turned, (x, y) = o.clone(), o[..., -64:].float().unflatten(-1, (-1, 2)).unbind(-1)
    turned[..., -64:] = torch.stack([x * cos + y * sin, y * cos - x * sin], -1).flatten(-2)
    return turned.view(len(o), n_groups, -1), None


def _do_without_cuda(attention, flashmla):
    """These are CUDA's alone, or Triton kernels that are slow to interpret."""
    from vllm.models.deepseek_v4 import compressor
    from vllm.models.deepseek_v4.nvidia.ops import o_proj
    from vllm.v1.worker.utils import KVBlockZeroer

    states.check_from_now_on()
    KVBlockZeroer.zero_block_ids = lambda zeroer, blocks: None  # attngen reads only what it has written
    flashmla.compute_fp8_einsum_recipe = lambda *block_size: ((1, 128, 128), False)
    compressor.DeepseekV4CompressorKVScoreLinear.forward = lambda self, x: x.float() @ self.weight.T.float()
    attention.fused_q_kv_rmsnorm = lambda q, kv, *given: (
        _normed(q, given[0], given[2]),
        _normed(kv, *given[1:]),
    )
    attention.execute_in_parallel = lambda first, others, *_, **__: (first(), [f and f() for f in others])
    o_proj.fused_inv_rope_fp8_quant = _rotated_back


def _layers_side_by_side(model, input_ids, positions, intermediate_tensors, inputs_embeds=None, **unused):
    x = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
    results = [layer.attn(positions, layer.attn_norm(x), None) for layer in model.layers]
    return model.norm(torch.stack([x, *results]).sum(0))


@functools.cache
def adjust_deepseek_v41():
    from vllm.models.deepseek_v41 import attention
    from vllm.models.deepseek_v41.nvidia import flashmla, model

    model.DeepseekV4MoE, model.DeepseekV4Model.forward = NoExperts, _layers_side_by_side
    model.supports_mhc_overlap = model.supports_ampere_mhc_overlap = model.use_ampere_mhc = lambda *_: False
    model.is_hopper = lambda: False  # its gathers between ranks would import CuTe
    model.mhc_boundary_weight = lambda *sizes: None
    model.DeepseekV41LLMForCausalLM.set_moe_parameters = lambda self: None
    if not ON_GPU:
        _do_without_cuda(attention, flashmla)


@functools.cache
def adjust_deepseek_v4():
    from vllm.models.deepseek_v4 import attention
    from vllm.models.deepseek_v4.nvidia import flashmla, model, mtp

    model.DeepseekV4MoE, model.DeepseekV4DecoderLayer.forward = NoExperts, _plain_layer
    model.DeepseekV4ForCausalLM.set_moe_parameters = lambda self: None
    for module in (model, mtp):
        module.mhc_post_tilelang = lambda x, *mixes: x
        module.hc_head_fused_kernel_tilelang = lambda x, *weights: x[:, 0].contiguous()
    if ON_GPU:
        return
    _do_without_cuda(attention, flashmla)
    mtp._FUSED_MTP_INPUT_RMSNORM_KERNEL = lambda x, positions, h, e_weight, h_weight, eps, streams: (
        _normed(x, e_weight, eps),
        _normed(h, h_weight, eps),
    )


def drafts_that_see_one_another(config):
    """As DSpark's do. The last request is padding, as is the last token."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    name, device = "model.layers.0.attn.swa_cache", "cuda" if ON_GPU else "cpu"
    cache = config.compilation_config.static_forward_context[name]
    builder = cache.get_attn_backend().get_builder_cls()(
        cache.get_kv_cache_config(config).spec, [name], config, device
    )
    offsets, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 2, 4, 4], [50, 9, 0]))
    sizes = {"num_reqs": 3, "num_actual_tokens": 5, "max_query_len": 2, "max_seq_len": 50}
    paging = {"seq_lens": lengths, "block_table_tensor": None, "slot_mapping": None}
    step = CommonAttentionMetadata(offsets, offsets.cpu(), **sizes, **paging, causal=False)
    built, window = builder.build(0, step), cache.window_size
    assert built.bounds.tolist() == [[48 - window, 50]] * 2 + [[7 - window, 9]] * 2 + [[0, 0]]
    assert built.longest == window + 2 and built.sequences[:4].tolist() == [0, 0, 1, 1]


def _prepare_and_cache(
    qkv, q_weight, k_weight, table, positions, heads, kv_heads, turning, eps, *sparse, **_
):
    """vLLM's fused kernel. `sparse` are the index heads' weights, the slots, the caches and the outputs."""
    all_heads, (cos, sin) = qkv.view(len(qkv), -1, 128), table[positions][:, None].float().chunk(2, -1)
    q, k, v, index = all_heads.tensor_split([heads, heads + kv_heads, heads + 2 * kv_heads], 1)
    for x, weight in zip(
        (q, k, index[:, :-1], index[:, -1:]), (q_weight, k_weight, *sparse[:2]), strict=False
    ):
        a, b, rest = _normed(x.float(), 1 + weight.float(), eps).tensor_split([turning // 2, turning], -1)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1))
    if sparse:
        slots, index_slots, cache, index_cache, size, q_out, index_q_out = sparse[3:10]
        kept = slots >= 0
        cache[slots[kept] // size, :, slots[kept] % size] = torch.cat([k, v], -1)[kept]
        index_cache[index_slots[kept] // size, index_slots[kept] % size] = index[kept, -1]
        q_out.copy_(q.flatten(1)), index_q_out.copy_(index[:, :-1].flatten(1))


def _gemma_norm(norm, x, residual=None, mxfp8=False):
    total = x if residual is None else x + residual
    normed = _normed(total, 1 + norm.weight.float(), norm.variance_epsilon)
    return normed if residual is None else (normed, total)


@functools.cache
def adjust_minimax_m3():
    # These modules import CuTe, for kernels that only later cards run.
    package = "vllm.models.minimax_m3.nvidia.ops"
    for name in ("index_decode_score", "dense_gemm1_mxfp8", "finalize_allreduce_norm"):
        answers = {"can_fuse_gemm1.return_value": False, "supports_fused_moe_finalize.return_value": False}
        sys.modules[f"{package}.{name}"] = mock.Mock(**answers)
    sys.modules["vllm.model_executor.warmup.minimax_m3_msa_warmup"] = mock.Mock()
    from vllm.models.minimax_m3.nvidia import model

    if not ON_GPU:
        model.ops.fused_minimax_m3_qknorm_rope_kv_insert = _prepare_and_cache
        model.MiniMAXGemmaRMSNorm.forward = _gemma_norm
