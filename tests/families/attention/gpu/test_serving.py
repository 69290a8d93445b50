"""What a server asks for: mixed batches, speculation, beams, rings, quantised output and invariance."""

import itertools
import random

import pytest
import torch

import attngen
from attngen._core.formats import dequantize, quantize
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify

PAGED = "q_paged_kv"
# Generation steps, drafts, chunks on both sides of the line between the families, prompts and padding.
REQUESTS = (
    (1, 5000),
    (1, 1),
    (4, 900),
    (8, 70),
    (16, 500),
    (17, 500),
    (65, 2000),
    (300, 300),
    (0, 0),
    (0, 33),
)


@pytest.fixture(params=[None, "portable"], ids=["default", "portable"])
def mixing_backend(request, device):
    """The choices that give a mixed batch to both families."""
    if request.param and device.type == "cuda":
        prefill = (
            kernel for kernel in request.getfixturevalue("built_kernels") if kernel["family"] == "prefill"
        )
        if all(kernel["backend"] != request.param for kernel in prefill):
            pytest.skip(f"the library has no {request.param} prefill kernel for this card")
    return request.param


@pytest.mark.parametrize("order", range(4))
@pytest.mark.parametrize("bounded", [True, False])
def test_mixed_batches_in_any_order(device, mixing_backend, order, bounded):
    lengths = tuple(random.Random(order).sample(REQUESTS, len(REQUESTS)))
    case = Case(
        lengths, layout=PAGED, ragged_q=True, bounded=bounded, padded=order == 3, return_softmax="lse"
    )
    verify(Call(case.but(backend=mixing_backend), device))


@pytest.mark.parametrize("kv_dtype", ["same", "fp8", "e5m2", "int8", "nvfp4"])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_mixed_batches_with_every_option(device, mixing_backend, kv_dtype, batch_invariant):
    scores = {
        "window": (700, 0),
        "alibi": "sequence",
        "softcap": 20.0,
        "sinks": True,
        "return_softmax": "stats",
    }
    cache = {"kv_dtype": kv_dtype, "cache_scales": "sequence", "cache_layout": "halves"}
    case = Case(REQUESTS, layout=PAGED, ragged_q=True, batch_invariant=batch_invariant, **scores, **cache)
    verify(Call(case.but(backend=mixing_backend), device))


@pytest.mark.parametrize(
    "changes",
    [
        {"kv_dtype": "fp8", "chunk_size": 200},
        {"kv_dtype": "e5m2", "dim": 256, "key_ranges": "spans", "window": (300, 0)},
        {"kv_dtype": "fp8", "dim": 512, "key_ranges": "spans"},
        {"dtype": "fp8", "dim": 192, "chunk_size": 200},
    ],
    ids=["llama4", "gemma3", "gemma4", "fp8_queries"],
)
def test_fp8_with_chunks_image_spans_and_wide_heads(device, backend, queries, changes):
    case = Case(((queries, 700), (queries, 333)), layout=PAGED, cache_scales="head", **changes)
    verify(Call(case.but(backend=backend), device))


def test_a_mixed_batch_runs_on_both_families(cuda, built_kernels):
    families = {kernel["name"]: kernel["family"] for kernel in built_kernels}
    if set(families.values()) != {"prefill", "decode"}:
        pytest.skip("the library lacks one of the families")
    chosen = Call(Case(REQUESTS, layout=PAGED, ragged_q=True), cuda).explain()
    assert {families.get(name) for name in chosen} >= {"prefill", "decode"}


@pytest.mark.parametrize("window", [None, (3, 0), (200, 0)], ids=str)
@pytest.mark.parametrize("tree_words", [0, 1, 2], ids=["chain", "tree32", "tree64"])
def test_ragged_drafts(device, backend, tree_words, window):
    lengths = ((1, 600), (5, 5), (7, 130), (0, 9), (16, 3000), (32, 70), (33, 129), (64, 400), (90, 100))
    case = Case(lengths, layout=PAGED, ragged_q=True, tree_words=tree_words, window=window, alibi="head")
    verify(Call(case.but(backend=backend), device))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("beams", [1, 4])
def test_beams(device, backend, queries, beams, page_size):
    lengths = ((queries, 700),) * beams + ((queries, 33),) * beams
    verify(Call(Case(lengths, layout=PAGED, beams=beams, page_size=page_size, backend=backend), device))


@pytest.mark.parametrize("kept_tokens", [0, 4, 130])
@pytest.mark.parametrize("ring_slack", [0, 21])
def test_rings_before_at_and_long_after_the_first_wrap(device, backend, queries, kept_tokens, ring_slack):
    size = kept_tokens + 100 + queries + ring_slack
    lengths = tuple((queries, keys) for keys in (2, size, size + 1, 2 * size - kept_tokens, 100_000))
    case = Case(lengths, layout=PAGED, window=(100, 0), kept_tokens=kept_tokens, ring_slack=ring_slack)
    verify(Call(case.but(alibi="head", backend=backend), device))


@pytest.mark.parametrize("out_scale", [0.003, 0.05, 1e-5], ids=["fine", "coarse", "saturating"])
@pytest.mark.parametrize("out_dtype", ["fp8", "nvfp4"])
def test_quantised_output_is_the_16_bit_result_quantised(device, backend, queries, out_dtype, out_scale):
    # Kept tokens lead both calls to the general kernel.
    lengths = ((queries, 4000), (queries, 3), (queries, 0))
    case = Case(lengths, layout=PAGED, window=(3000, 0), kept_tokens=1, backend=backend)
    call = Call(case.but(out_dtype=out_dtype), device)
    scale = call.options["out_scale"].fill_(out_scale)
    out, _ = verify(call)
    stored, block_scales = quantize(Call(case, device).run()[0], out.dtype, scale)
    found = dequantize(out, None, call.options.get("out_block_scales"))
    assert torch.equal(found, dequantize(stored, None, block_scales))


@pytest.mark.parametrize("out_dtype", ["fp8", "nvfp4"])
def test_a_nan_shows_in_a_quantised_output(device, backend, queries, out_dtype):
    case = Case(((queries, 40),), layout=PAGED, causal=False, out_dtype=out_dtype, backend=backend)
    call = Call(case, device)
    call.v[..., 25] = torch.nan
    found = dequantize(call.run()[0], None, call.options.get("out_block_scales"))
    spoilt = torch.zeros_like(found, dtype=torch.bool)
    spoilt[..., slice(16, 32) if out_dtype == "nvfp4" else 25] = True
    assert torch.equal(found.isnan(), spoilt)


def attend_to_some(call, sequences, **options):
    """Runs some of the call's sequences, in bounds that just fit. Returns each one's output and LSE."""
    offsets = call.options["cu_seqlens_q"].tolist()
    lengths = [call.case.lengths[sequence % len(call.case.lengths)] for sequence in sequences]
    rows = [row for sequence in sequences for row in range(*offsets[sequence : sequence + 2])]
    q_lens = [q_len for q_len, _ in lengths]
    width = -(-max(keys for _, keys in lengths) // call.case.page_size)
    table, kv_lens = call.options["page_table"][sequences, :width], call.options["kv_lens"][sequences]
    options |= {
        "cu_seqlens_q": kv_lens.new_tensor([0, *itertools.accumulate(q_lens)]),
        "max_seqlen_q": max(q_lens),
    }
    out, lse = attngen.paged_attention(
        call.q[rows], call.k, call.v, table, kv_lens, causal=True, return_softmax="lse", **options
    )
    return torch.cat([out.float(), lse[..., None]], dim=-1).split(q_lens)


@pytest.mark.parametrize("sequence", [0, 2, 3, 5, 6, 7], ids=lambda index: "{}x{}".format(*REQUESTS[index]))
def test_an_invariant_request_has_the_same_bits_in_any_batch(cuda, mixing_backend, sequence):
    call = Call(Case(REQUESTS, repeat=20, layout=PAGED, ragged_q=True), cuda)
    options = {"batch_invariant": True, "backend": mixing_backend}
    (alone,) = attend_to_some(call, [sequence], **options)
    for others in ([10, 11] * 3, [17, 10, 18, 12, 16, 14], list(range(1, 200))):
        assert torch.equal(attend_to_some(call, [sequence, *others], **options)[0], alone), len(others)
        assert torch.equal(attend_to_some(call, [*others, sequence], **options)[-1], alone), len(others)
