"""Chunked prefill, whose rounds are the same on the CPU as on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.latent_batches import FP8, Batch, Prompts, ints

import attngen
from attngen import mla
from attngen.reference import mla as reference

SMALL = {"latent_dim": 32, "rope_dim": 16, "page_size": 4}
NO_CACHE = dict.fromkeys(("cache", "page_table", "kv_lens", "max_prefix_tokens"))


@pytest.fixture
def prompts():
    torch.manual_seed(0)
    return Prompts(Batch((9, 0, 14), **SMALL), (3, 5, 2), own_dim=16)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=4), st.integers(1, 30))
@settings(max_examples=30)
def test_any_budget_gives_the_unchunked_result(sequences, budget):
    prefixes, lengths = zip(*sequences, strict=True)
    prompts = Prompts(Batch(prefixes, dtype=torch.float32, **SMALL), lengths, own_dim=8)
    chunked, whole = (
        prompts.run(f, budget=budget, return_softmax="stats") for f in (mla.prefill, reference.prefill)
    )
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize("budget", [3, 5, 12])
def test_heads_in_groups_give_the_unchunked_result(budget):
    torch.manual_seed(0)
    prompts = Prompts(Batch((9, 0, 14), dtype=torch.float32, **SMALL), (3, 5, 2), heads=12, own_dim=8)
    chunked, whole = (
        prompts.run(f, budget=budget, return_softmax="stats") for f in (mla.prefill, reference.prefill)
    )
    torch.testing.assert_close(chunked, whole)


@pytest.mark.parametrize("softmax", [None, "lse", "stats"])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_workspace_changes_nothing_and_holds_no_result(prompts, softmax, has_out):
    expected = prompts.run(mla.prefill, budget=8, return_softmax=softmax or "lse")
    workspace = torch.full((1 << 16,), 0xFF, dtype=torch.uint8)
    out = torch.empty_like(expected[0]) if has_out else None
    found = prompts.run(mla.prefill, budget=8, return_softmax=softmax, out=out, workspace=workspace)
    assert (workspace != 0xFF).any()
    workspace.fill_(0xFF)
    torch.testing.assert_close(found, expected if softmax else expected[0], rtol=0, atol=0)


def test_a_short_workspace_leaves_out_unwritten(prompts):
    out = torch.full_like(prompts.run(mla.prefill, budget=8), 7)
    for size in range(0, 1 << 16, 256):
        try:
            prompts.run(mla.prefill, budget=8, out=out, workspace=torch.empty(size, dtype=torch.uint8))
            break
        except ValueError as error:
            assert str(error).startswith("workspace must hold") and (out == 7).all()
    assert size > 0 and (out != 7).any()


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("cache_dtype", [None, FP8, torch.uint8])
def test_every_cache_format_matches_the_oracle(cache_dtype, ragged):
    torch.manual_seed(0)
    prompts = Prompts(
        Batch((20, 0, 7), cache_dtype=cache_dtype), (4, 4, 4), heads=2, own_dim=16, ragged=ragged
    )
    for prefill in (mla.prefill, reference.prefill):
        prompts.check(*prompts.run(prefill, budget=8, return_softmax="lse"))


def test_the_error_does_not_grow_with_the_rounds():
    torch.manual_seed(0)
    prompts = Prompts(Batch((120,), latent_dim=32, rope_dim=0), (8,), own_dim=16)
    prompts.check(prompts.run(budget=1))


def test_without_a_cache_only_the_new_tokens_count():
    prompts = Prompts(Batch((0, 0), **SMALL), (6, 3), own_dim=16)
    prompts.check(*prompts.run(**NO_CACHE, return_softmax="lse"))


@pytest.mark.parametrize(("bound", "rounds"), [(23, 3), (31, 4), (None, 5), (10**9, 5)])
def test_the_batch_shares_one_budget(prompts, bound, rounds):
    projected = []

    def project(latent):
        projected.append(len(latent))
        return F.linear(latent, prompts.weight)

    out = torch.empty(10, 4, 16, dtype=torch.bfloat16)
    assert prompts.run(up_projection=project, budget=10, max_prefix_tokens=bound, out=out) is out
    assert projected == [sum(prompts.lengths)] + [10] * rounds
    prompts.check(out)


def test_a_bound_that_is_too_small_does_no_harm_if_the_last_round_reaches_the_end(prompts):
    prompts.check(prompts.run(budget=4, max_prefix_tokens=21))


def test_a_gapped_projection_gives_the_same_bits(prompts):
    own, v = prompts.weight.view(4, 32, 32).chunk(2, 1)
    gapped = torch.cat([own, torch.full_like(own, torch.nan), v], 1).flatten(0, 1)
    assert torch.equal(prompts.run(budget=6, up_projection=gapped, gapped=True), prompts.run(budget=6))


def test_a_round_leaves_out_the_queries_of_sequences_that_it_has_no_keys_for(prompts, monkeypatch):
    seen = []

    def attention(q, k, v, cu_seqlens_q, **options):
        seen.append(cu_seqlens_q.diff().tolist())
        return attngen.attention(q, k, v, cu_seqlens_q=cu_seqlens_q, **options)

    monkeypatch.setattr("attngen._families.mla.prefill.attention", attention)
    prompts.check(prompts.run(budget=8, max_prefix_tokens=32))
    assert seen[1:] == [[3, 0, 0], [3, 5, 2], [0, 0, 2], [0, 0, 0]]


@pytest.mark.parametrize("spare_tokens", [0, 1])
def test_batched_queries_fill_an_out_of_any_strides(spare_tokens):
    prompts = Prompts(Batch((9, 14), **SMALL), (3, 3), own_dim=16, ragged=False)
    out = torch.zeros(2, 3 + spare_tokens, 4, 16, dtype=torch.bfloat16)[:, :3]
    assert prompts.run(budget=8, out=out) is out
    assert torch.equal(out, prompts.run(budget=8))


def test_fp8_input_gives_bfloat16(prompts):
    chunked, whole = (prompts.run(f, budget=6, **prompts.in_fp8()) for f in (mla.prefill, reference.prefill))
    assert chunked.dtype == whole.dtype == torch.bfloat16
    torch.testing.assert_close(chunked, whole, atol=2e-2, rtol=0)
    exact = prompts.expected(torch.float64)[0]
    assert 0.01 < (chunked - exact).norm() / exact.norm() < 0.08


@pytest.mark.parametrize(
    ("named", "change"),
    [
        *(("budget", {"budget": bad}) for bad in (0, -1, 0.5, None, True)),
        ("budget", NO_CACHE),
        ("max_prefix_tokens", {"max_prefix_tokens": 20}),
        ("max_prefix_tokens", {"max_prefix_tokens": -1}),
        ("kv_lens", {"kv_lens": ints([12, 4, 16])}),
        ("kv_lens", {"kv_lens": ints([12])}),
        ("page_table", {"page_table": None}),
        ("cache", {"cache": torch.zeros(12, 4, 1, 32, dtype=torch.bfloat16)}),
        ("cache_scale", {"cache_scale": torch.ones(1)}),
        ("k_scale", {"k_scale": torch.ones(1)}),
        ("latent", {"latent": torch.zeros(10, 32)}),
        ("k_pe", {"k_pe": torch.zeros(9, 16, dtype=torch.bfloat16)}),
        ("up_projection", {"up_projection": torch.zeros(64, 32, dtype=torch.bfloat16)}),
        ("up_projection", {"up_projection": lambda latent: latent[:1]}),
        ("return_softmax", {"return_softmax": True}),
        ("scale", {"scale": -1.0}),
        ("softcap", {"softcap": -1.0}),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(prompts, named, change):
    out = torch.zeros(10, 4, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=rf"\b{named}\b"):
        prompts.run(**{"budget": 4, "out": out} | change)
    assert not out.any()


def test_a_weight_that_requires_grad_runs_and_refuses_backward(prompts):
    out = prompts.run(budget=6, up_projection=prompts.weight.clone().requires_grad_())
    prompts.check(out.detach())
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()


def test_explain_lists_every_round(prompts, library_dir):
    kernels = prompts.run(lambda **given: attngen.explain(mla.prefill, sm=90, **given), budget=12)
    kinds = "mla_cache", ("prefill", "decode")
    assert [sum(name.startswith(kind) for name in kernels) for kind in kinds] == [5, 3]


def test_merge_takes_a_wide_running_result_and_a_narrow_part():
    outs, lses = (
        [torch.full((1, 1, 8), 1.001), torch.full((1, 1, 8), 3.0).bfloat16()],
        [torch.zeros(1, 1)] * 2,
    )
    torch.testing.assert_close(attngen.merge(outs, lses)[0], torch.full((1, 1, 8), 2.0005))
    assert attngen.merge(outs[::-1], lses)[0].dtype == torch.bfloat16
