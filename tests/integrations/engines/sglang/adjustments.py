"""What SGLang needs in order to run without its compiled packages, and on a CPU. None of it is attention."""

import importlib
import multiprocessing
from unittest import mock

import numpy as np
import torch


def do_without_compiled_packages():
    if not torch.cuda.is_available():  # some modules look up their operators for the CPU as they are imported
        torch.ops.sgl_kernel = importlib.import_module("sgl_kernel")
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.attention import merge_state
    from sglang.srt.mem_cache import allocation
    from sglang.srt.models import gpt_oss, qwen2_moe
    from sglang.srt.models import qwen3_5 as qwen
    from sglang.srt.multimodal.processors import whisper

    # SGLang has these kernels in Triton too, for other platforms.
    for module in (allocation, cache_locs, cache_move, eagle, reconstruct_tree, spec_tree):
        module._is_cpu, module._is_xpu = False, True
    spec_tree._is_cuda = merge_state._is_cuda = False

    # The checkpoint's experts give 0 too. SGLang's form of them in PyTorch cannot be captured in a graph.
    for experts in (gpt_oss.GptOssSparseMoeBlock, qwen2_moe.Qwen2MoeSparseMoeBlock):
        experts.forward = lambda block, x, *args, **options: torch.zeros_like(x)
    # DeepSeek-V3 drafts for itself with its whole model, and not with a further layer that has experts.
    as_draft = ModelConfig._config_draft_model
    ModelConfig._config_draft_model = lambda config: (
        config.hf_config.model_type.startswith(("qwen", "deepseek_v4")) and as_draft(config)
    )
    whisper.load_audio = np.load
    # Around Qwen's attention layers, PyTorch's operators are quicker than compiling the fused ones.
    qwen._is_cpu, qwen._is_cuda = False, True  # so its linear layers get their projections as on a GPU
    qwen._gdn_decode_fused_proj_conv = True
    attention = qwen.Qwen3_5AttentionDecoderLayer
    attention.forward_prepare_cuda_fused = attention.forward_prepare_native
    qwen.fused_sigmoid_mul = lambda x, gate, inplace: x * gate.sigmoid().flatten(1)
    if torch.cuda.is_available():
        from sglang.srt.layers.attention import triton_backend
        from sglang.srt.layers.attention.dsa import dsa_indexer
        from sglang.srt.mem_cache import memory_pool
        from sglang.srt.model_executor.runner_backend_utils import weak_ref_tensor

        triton_backend.is_arch_support_pdl = lambda: False  # which it asks sgl_kernel
        memory_pool.can_use_store_cache = lambda *sizes: False  # which it would compile with nvcc
        dsa_indexer.resolve_num_sms = lambda: 132  # which it asks DeepGEMM, for DeepGEMM's own use
        weak_ref_tensor.weak_ref_tensor = torch.Tensor.detach  # a strong reference costs only memory


def start_no_detokenizer():
    """Without a tokenizer it gets no message, but its imports take longer than a test's requests."""
    from sglang.srt.entrypoints.engine import Engine

    Engine._launch_detokenizer_subprocesses = classmethod(lambda engine, **options: ([], []))


def _merge_state(first, first_lse, second, second_lse, out, out_lse):
    torch.logaddexp(first_lse, second_lse, out=out_lse)
    share = (first_lse - out_lse).exp()[..., None]
    out.copy_(first * share + second * (1 - share))


def _read_rows(rows, slots, latent, rope):
    latent[:], rope[:] = rows[slots].to(latent.dtype).split([latent.shape[-1], rope.shape[-1]], -1)


def run_on_cpu():
    import sglang.srt.entrypoints.engine
    import sglang.srt.managers.tp_worker
    import sglang.srt.models.registry  # noqa: F401
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention import merge_state
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.mem_cache import kv_cache_configurator, memory_pool
    from sglang.srt.mem_cache.kv.layout import mla
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models import baichuan
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha
    from sglang.srt.platforms import current_platform

    # Importing SGLang takes longer than all the rest, so every process inherits this one's modules.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *args, **options: None
    # Triton's interpreter takes a minute over these, which have a program for each token.
    merge_state.merge_state_triton = _merge_state
    memory_pool.get_mla_kv_buffer_triton = mla.get_mla_kv_buffer_triton = _read_rows
    # SGLang's own linear kernels for the CPU track no states.
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    torch.Tensor.pin_memory = lambda tensor: tensor

    # It asks this for its defaults for sparse attention.
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    # The limits of its own kernels for the CPU: one kind of RoPE, no FP8, no invariant products.
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])
    kv_cache_configurator.current_platform = mock.Mock(wraps=current_platform, is_cpu=lambda: False)
    ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None
    # It puts its slopes on a GPU whatever the device.
    on_cpu = mock.patch(
        "torch.tensor", lambda values, dtype, device=None: torch.as_tensor(values, dtype=dtype)
    )
    baichuan.BaiChuanAttention.__init__ = on_cpu(baichuan.BaiChuanAttention.__init__)
    # Only its branches for CUDA, which are in Triton, write and read a cache that is sharded.
    parallel_state.is_cuda = lambda: True
    mixin = forward_mha.DeepseekMHAForwardMixin
    for name in ("_set_mla_kv_buffer", "_get_mla_kv_buffer"):
        setattr(mixin, name, mock.patch.object(forward_mha, "_is_cuda", True)(getattr(mixin, name)))
