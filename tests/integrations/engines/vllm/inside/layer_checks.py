"""Drives vLLM's layers and their builders directly, for what only a model with a processor would reach.

Each check compares with attention in float32 under a mask that is written out.
"""

import copy
import pickle
import random
import subprocess
import sys
import traceback
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tests.integrations.engines.vllm.inside import watching
from tests.integrations.engines.vllm.inside.layer_batch import (
    BLOCK,
    CACHED,
    DEVICE,
    FLOAT,
    HEADS,
    LAST,
    LENGTHS,
    UNBUILT_SM,
    Batch,
    assert_close,
    exact,
    ints,
    normal,
)
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import attention as layers
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.workspace import unlock_workspace

import attngen
from attngen.integrations._serving import planning
from attngen.integrations.vllm import sharing, steps

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def on_gpu(function):
    return check(function) if DEVICE.type == "cuda" else function


def on_cpu(function):
    return check(function) if DEVICE.type == "cpu" else function


@check
def layouts(config):
    for layout in KVCacheLayout:
        batch = Batch(config, layout=layout)
        assert_close(batch.run(), batch.expected())


@check
def head_sizes(config):
    for dim, dim_v in ((80, 80), (192, 128), (512, 512)):
        batch = Batch(config, dim=dim, head_size_v=dim_v)
        assert batch.layer.attn_backend.supports_head_size_v(dim, dim_v)
        assert_close(batch.run(), batch.expected())


@check
def chunks(config):
    batch = Batch(config, layers.ChunkedLocalAttention, attention_chunk_size=32)
    batch.step((0, 0, 0), (1, 32, 50))
    assert_close(batch.step(), batch.expected(lambda i, j, _: (j <= i) & (i // 32 == j // 32)))


@check
def non_causal_window(config):
    batch = Batch(config, per_layer_sliding_window=9)
    assert_close(batch.run(causal=False), batch.expected(lambda i, j, _: (i - j).abs() < 9))


@check
def image_spans(config):
    spans = {0: [(5, 30), (40, 44)], 2: [(10, 20), (55, 85)]}

    def rule(i, j, request, clamps):
        visible = (j <= i) & (i - j < 9)
        for first, last in spans.get(request, ()):
            visible |= (first <= i) & (i <= last) & (first <= j) & (j <= last)
        return visible & (i - j < 9) if clamps else visible

    for clamps in (False, True):
        batch = Batch(config, per_layer_sliding_window=9, mm_prefix_clamp_sliding_window=clamps)
        assert_close(batch.run(mm_req_doc_ranges=spans), batch.expected(lambda *a, c=clamps: rule(*a, c)))
    batch = Batch(config, use_mm_prefix=False)
    assert_close(batch.run(mm_req_doc_ranges=spans), batch.expected())


@check
def shared_keys(config):
    batch = Batch(config)
    batch.run()
    later = batch.new_layer(layers.Attention, 64, kv_sharing_target_layer_name=batch.layer.layer_name)
    later.kv_cache, junk = batch.layer.kv_cache, -batch.rows(batch.k)
    found = batch.call(later, batch.metadata(CACHED, LENGTHS), batch.rows(batch.q), junk, junk)
    assert_close(found, batch.expected())


@check
def cross_attention(config):
    batch = Batch(config, layers.CrossAttention)
    encoder = {"encoder_seq_lens": ints(LENGTHS).to(DEVICE), "encoder_seq_lens_cpu": ints(LENGTHS).numpy()}
    keys = torch.cat(batch.k), torch.cat(batch.v)
    for begins, ends, new in (((0, 0, 0), (3, 1, 2), keys), ((3, 1, 2), (4, 2, 3), (None, None))):
        step = batch.metadata(begins, ends, **encoder)
        found = batch.call(batch.layer, step, batch.rows(batch.q, begins, ends), *new)
        assert_close(found, batch.rows(list(map(exact, batch.q, batch.k, batch.v)), begins, ends))


def with_cache_format(config, name):
    cache_config = copy.copy(config.cache_config)
    cache_config.cache_dtype = name
    return {"cache_config": cache_config}


def assert_fp8_cache_is_exact(config, name, dtype, dim=64):
    batch = Batch(config, dim=dim, **with_cache_format(config, name))
    batch.layer.kv_cache = batch.layer.kv_cache.to(dtype).view(torch.uint8)
    batch.layer._k_scale, batch.layer._v_scale = torch.tensor([[0.3, 2.0], [3.0, 0.01]], **FLOAT)
    found = batch.run()
    for requests, scale in (
        (batch.k, batch.layer._k_scale[:, None]),
        (batch.v, batch.layer._v_scale[:, None]),
    ):
        limit = torch.finfo(dtype).max  # the cache saturates, where torch's cast may give NaN
        requests[:] = [
            (x * scale.reciprocal()).clamp(-limit, limit).to(dtype).float() * scale for x in requests
        ]
    assert_close(found, batch.expected())


@check
def scales_by_head(config):
    assert_fp8_cache_is_exact(config, "fp8", torch.float8_e4m3fn)


@check
def an_e5m2_cache(config):
    assert_fp8_cache_is_exact(config, "fp8_e5m2", torch.float8_e5m2)


@check
def an_fp8_cache_with_heads_of_512(config):
    assert_fp8_cache_is_exact(config, "fp8", torch.float8_e4m3fn, dim=512)


@check
def scales_of_a_16_bit_cache(config):
    batch = Batch(config)
    batch.layer._v_scale.fill_(3)
    assert_close(batch.run(), batch.expected())


@check
def quantised_output(config):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic

    with mock.patch.object(config.compilation_config.pass_config, "fuse_attn_quant", True):
        batch = Batch(config)
    batch.run()
    layer, q = batch.layer, batch.rows(batch.q)
    assert layer.impl.fused_output_quant_supported(kFp8StaticTensorSym)
    assert not layer.impl.fused_output_quant_supported(kNvfp4Dynamic)
    out, scale = torch.empty_like(q, dtype=torch.float8_e4m3fn), torch.tensor(0.25, **FLOAT)
    metadata = batch.builder.build(0, batch.metadata(CACHED, LENGTHS))
    layer.impl.forward(layer, q, None, None, layer.kv_cache, metadata, out, scale)
    assert_close(out.float() * scale, batch.expected(), rtol=2**-4 + 0.02)  # FP8 has four significant bits


@check
def vision_encoder(config):
    chosen = SimpleNamespace(mm_encoder_attn_backend=AttentionBackendEnum.ATTNGEN, mm_encoder_attn_dtype=None)
    with mock.patch.object(config.model_config, "multimodal_config", chosen):
        layer = layers.MMEncoderAttention(HEADS, 80, prefix="vision")
    q, k, v = normal(2, 50, 3, HEADS, 80).unbind(2)
    assert_close(layer(*(x.flatten(2) for x in (q, k, v))), torch.stack(list(map(exact, q, k, v))))
    image = torch.arange(50) >= 18
    found = layer(q[:1], k[:1], v[:1], cu_seqlens=ints([0, 18, 50]).to(DEVICE), max_seqlen=None)
    assert_close(found, exact(q[0], k[0], v[0], image[:, None] == image))
    assert watching.calls["attention"]["vision"] == 2


@check
def latent_prefill_back_end(config):
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    backend = MLAPrefillBackendEnum.ATTNGEN.get_class()(
        num_heads=2, scale=192**-0.5, vllm_config=config, **sizes
    )
    q, k, v = normal(5, 2, 192), normal(25, 2, 192), normal(25, 2, 128)
    offsets = {"query_start_loc": ints([0, 5]).to(DEVICE), "cu_seq_lens": ints([0, 20]).to(DEVICE)}
    backend.prepare_metadata(step := SimpleNamespace(max_query_len=5, **offsets))
    new, out = backend.run_prefill_new_tokens(q, k[20:], v[20:], True), torch.empty_like(v[:5])
    merge_attn_states(out, *backend.run_prefill_context_chunk(step, q, k[:20], v[:20]), *new)
    assert_close(out, exact(q, k, v, torch.ones(5, 25).tril(20).bool()))


@check
def indexer_choices(config):
    """A model's logits hardly show a wrong key among its many, so here each choice is checked."""
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    from attngen.integrations.vllm import indexer

    batch, heads, top, begins = Batch(config), 16, 20, (69, 10, 50)
    cache = DeepseekV32IndexerCache(132, torch.uint8, "check.indexer", config.cache_config)
    cache.attngen_indexer = chooser = indexer.Indexer(heads, 128, top, torch.float32)
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=132, dtype=torch.uint8)
    builder = indexer.IndexerBuilder(spec, [cache.prefix], config, DEVICE)
    stored = torch.zeros(batch.table.numel(), BLOCK, 132, dtype=torch.uint8, device=DEVICE)
    q = [normal(length, heads, 128).to(torch.float8_e4m3fn) for length in LENGTHS]
    k, weights = ([normal(length, width).float().abs() for length in LENGTHS] for width in (128, heads))

    def choose(begins, ends):
        inputs = [batch.rows(x, begins, ends) for x in (q, k, weights)]
        out = torch.empty(len(inputs[0]), top, dtype=torch.int32, device=DEVICE)
        chooser.choose(builder.build(0, batch.metadata(begins, ends)), stored, *inputs, out)
        return out.tolist()

    with mock.patch.object(indexer, "_most_gathered_keys", lambda _: 100):  # two groups of prompts
        choose((0, 0, 0), begins)
    chosen = iter(choose(begins, LENGTHS))
    for request, begin in enumerate(begins):
        keys = attngen.reference.indexer.dequantize(attngen.indexer.quantize(k[request])).float()
        scores = (weights[request][..., None] * (q[request].float() @ keys.T).relu()).sum(1)
        slots = (batch.table[request, :, None] * BLOCK + torch.arange(BLOCK)).flatten().tolist()
        for token in range(begin, LENGTHS[request]):
            found = scores[token, : token + 1][[slots.index(slot) for slot in next(chosen) if slot >= 0]]
            best = scores[token, : token + 1].topk(min(top, token + 1)).values
            torch.testing.assert_close(found.sort(descending=True).values, best, rtol=2e-3, atol=0)


@on_gpu
def no_waiting(config):
    batch = Batch(config)
    batch.run()
    step = batch.metadata(CACHED, LENGTHS, mm_req_doc_ranges={0: [(5, 30)]})
    inputs = [batch.rows(x) for x in (batch.q, batch.k, batch.v)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch.call(batch.layer, step, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@check
def invariance_to_chunks(config):
    for window in (None, 9, 33):
        with mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True):
            batch = Batch(config, per_layer_sliding_window=window)
        whole = batch.step((0, 0, 0)).split(LENGTHS)
        assert_close(
            batch.rows(whole), batch.expected(lambda i, j, _, w=window or 99: (j <= i) & (i - j < w))
        )
        for begins in (CACHED, LAST):
            assert batch.step(begins).equal(batch.rows(whole, begins)), f"{window=}, {begins=}"


@check
def steps_that_get_shared_prefixes(config):
    def is_shared(batch, decodes=8, prompts=1, keys=300, for_capture=False, **more):
        counts = [1] * decodes + [20] * prompts
        offsets, lengths = ints([0, *counts]).cumsum(0).int(), ints([keys] * len(counts))
        table = torch.arange(19, dtype=torch.int32, device=DEVICE).repeat(len(counts), 1)
        step = batch.metadata(CACHED, LENGTHS, **more).replace(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=lengths.to(DEVICE),
            seq_lens_cpu_upper_bound=lengths,
            num_actual_tokens=sum(counts),
            max_seq_len=keys,
            block_table_tensor=table,
        )
        built = (
            batch.builder.build_for_cudagraph_capture(step) if for_capture else batch.builder.build(0, step)
        )
        return built.shared_prefixes is not None and bool((built.shared_prefixes[:, 1] == 288).all())

    batch = Batch(config)
    assert is_shared(batch) and is_shared(batch, decodes=0, prompts=8, for_capture=True)
    assert not is_shared(batch, decodes=7) and not is_shared(batch, decodes=7, prompts=0, for_capture=True)
    assert not is_shared(batch, mm_req_doc_ranges={8: [(285, 290)]})
    watching.grouped.clear()
    assert not is_shared(batch, keys=256) and not watching.grouped
    assert not is_shared(Batch(config, per_layer_sliding_window=9))
    assert not is_shared(Batch(config, alibi_slopes=[0.1] * HEADS))
    for change in (
        mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True),
        mock.patch.object(config.cache_config, "enable_prefix_caching", False),
        mock.patch.object(attngen, "find_shared_prefixes", mock.Mock(side_effect=attngen.NoKernelError)),
    ):
        with change:
            assert not is_shared(Batch(config))


def latent_invariance_to_chunks(config):
    """On the first layer of a running MLA model."""
    layer = next(iter(config.compilation_config.static_forward_context.values()))
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=layer.head_size, dtype=torch.bfloat16)
    builder = layer.attn_backend.get_builder_cls()(spec, [layer.layer_name], config, DEVICE)
    batch = Batch(config)
    cache = normal(batch.table.numel(), BLOCK, layer.head_size)
    q = [normal(length, layer.num_heads, layer.head_size) for length in LENGTHS]

    def attend(begins):
        metadata = builder.build(0, batch.metadata(begins, LENGTHS))
        return layer.impl.forward_mqa(batch.rows(q, begins), cache, metadata, layer)[0].clone()

    whole = attend((0, 0, 0)).split(LENGTHS)
    for begins in (CACHED, LAST):
        assert attend(begins).equal(batch.rows(whole, begins)), f"{begins=}"


@check
def the_workspace_suits_any_batch_of_a_large_engine(config):
    """With less than it wants, a call is slower."""
    limits, draw = steps.Limits(256, 8192, 1, 65536, BLOCK), random.Random(0)

    def attend(step):
        q = planning.blank(step.tokens, 32, 128, dtype=torch.bfloat16)
        cache = planning.blank(limits.blocks, BLOCK, 8, 128, dtype=torch.bfloat16)
        ragged = {"cu_seqlens_q": step.query_start_loc, "max_seqlen_q": step.max_query_len}
        for groups in sharing.planned_prefixes(step, True):
            pages = step.block_table, step.seq_lens
            attngen.paged_attention(q, cache, cache, *pages, causal=True, shared_prefixes=groups, **ragged)

    held = steps.plan("", attend, limits, attend)
    for _ in range(300):
        requests, length = (int(most ** draw.random()) for most in (limits.requests, limits.tokens))
        tokens = min(draw.randint(length + requests - 1, length * requests), limits.tokens)
        step = limits.step(requests, length)._replace(tokens=tokens)
        assert planning.require_kernels("", DEVICE, attend, step) <= held, f"{requests=} {length=} {tokens=}"


@on_gpu
def a_batch_that_outgrows_the_workspace_is_served(config):
    batch = Batch(config)
    batch.layer.impl._workspace.size = 1
    assert_close(batch.run(), batch.expected())


@check
def refusals(config):
    with pytest.raises(ValueError, match="no cache format nvfp4"):
        Batch(config, **with_cache_format(config, "nvfp4"))
    with (
        mock.patch.object(planning, "sm_of", lambda device: UNBUILT_SM),
        pytest.raises(attngen.NoKernelError, match=rf"(?s)gen-kernels.*{UNBUILT_SM}"),
    ):
        Batch(config, dim=72)
    with pytest.raises(ValueError, match=r"head size .* up to 512, got 520"):
        Batch(config, dim=520)
    with (
        mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True),
        mock.patch.object(config.model_config, "is_mm_prefix_lm", True),
        pytest.raises(ValueError, match="image spans in a sliding window"),
    ):
        Batch(config, per_layer_sliding_window=9)
    with pytest.raises(NotImplementedError, match="causal"):
        Batch(config).step(causal=ints([1, 0, 1]))


@check
def another_interface(config):
    from attngen.integrations._serving.interface import InterfaceError

    changed = mock.patch("vllm.v1.attention.backend.AttentionImpl.forward", lambda self, layer, novelty: None)
    with changed, mock.patch.dict(sys.modules), pytest.raises(InterfaceError, match=r"novelty.*vllm 0.36"):
        del sys.modules["attngen.integrations.vllm"]
        AttentionBackendEnum.ATTNGEN.get_class()


@on_cpu
def a_spawned_process_knows_the_name(config):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    chosen = pickle.dumps(config.attention_config.backend)
    printed = subprocess.run([sys.executable, "-c", script], input=chosen, stdout=subprocess.PIPE, check=True)
    assert printed.stdout.split()[-1] == b"ATTNGEN"


@check
def bad_values(config):
    """The reference raises at the call, so on the CPU a kernel's report is stood in for."""
    batch = Batch(config)
    batch.step((0, 0, 0), CACHED)
    if DEVICE.type == "cpu":
        report = attngen._core.errors.Reported("attention\tpage_table\t2\tint 99\tpage_table for request 2")
        attngen._core.bad_values.deliver(report)
    else:
        batch.table[2, 0] = 99
        found, good = batch.step(), sum(LENGTHS[:2]) - sum(CACHED[:2])
        assert_close(found[:good], batch.expected()[:good])
        assert found[good:].isnan().all()
        batch.builder.build(0, batch.metadata(CACHED, LENGTHS))
    (alarm,) = watching.alarms
    assert "page_table" in alarm and "request 2" in alarm


def run_all(config, checks):
    """Each check's traceback, or None. The engine is of no use afterwards."""
    unlock_workspace()
    config.scheduler_config.max_num_batched_tokens = 256
    outcomes = {}
    for function in checks:
        torch.manual_seed(0)
        try:
            with (
                set_current_vllm_config(config),
                set_default_torch_dtype(torch.bfloat16),
                torch.inference_mode(),
            ):
                outcomes[function.__name__] = function(config)
        except (Exception, pytest.fail.Exception):
            outcomes[function.__name__] = traceback.format_exc()
    return outcomes
