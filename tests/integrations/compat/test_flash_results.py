"""Results on the CPU path. gpu/test_flash_dropins.py runs the same cases on the kernels."""

import math
from types import SimpleNamespace

import pytest
import torch
from tests.integrations.compat.flash_cases import EVERY_PATH, MODULES, SAMPLED, AttentionCase, CacheCase
from tests.integrations.compat.flash_combine import SHAPES, check_combine

import attngen
from attngen._families.cache.append_kv import APPEND_KV
from attngen.compat import flash_attn as fa2
from attngen.compat import flash_attn_interface as fa3
from attngen.compat._flash import attend, direct, kvcache

CASES = SAMPLED | EVERY_PATH


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("name", CASES)
def test_a_call_matches_the_oracle(name):
    call = CASES[name].build("cpu")
    call.check(call.run())


@pytest.fixture
def kernels_planned(monkeypatch, library_dir):
    """Sends each operation through the library's own checks and dispatch, which the CPU path skips."""
    kernels = []

    def planned(operation):
        def plan_and_run(*arguments, **options):
            kernels.extend(attngen.explain(operation, *arguments, sm=90, **options))
            return operation(*arguments, **options)

        return plan_and_run

    def planned_operator(operator):
        run = planned(lambda **given: operator.run(given))
        run_after = planned(lambda earlier, given: operator.run_after(APPEND_KV, dict(earlier), dict(given)))
        return SimpleNamespace(
            run=lambda given, *_, **__: run(**given),
            run_after=lambda _, earlier, given, new: run_after([*earlier.items()], [*given.items()]),
        )

    for module, name in ((attend, "ATTENTION"), (direct, "ATTENTION"), (kvcache, "APPEND_KV")):
        monkeypatch.setattr(module, name, planned_operator(getattr(module, name)))
    for module, name in ((kvcache, "rotate"), (fa3, "merge")):
        monkeypatch.setattr(module, name, planned(getattr(module, name)))
    return kernels


def test_the_library_has_kernels_for_every_case(kernels_planned):
    for case in CASES.values():
        kernels_planned.clear()
        case.build("cpu").run()
        assert kernels_planned[-1].startswith(("prefill", "decode")), case
    fa3.flash_attn_combine(torch.zeros(3, 2, 5, 4, 59), torch.zeros(3, 2, 5, 4), out_dtype=torch.float16)
    assert kernels_planned[-1].startswith("merge")


def test_a_causal_rotary_step_launches_one_kernel_before_attention(kernels_planned):
    CacheCase(version=2, queries=1, new_keys=1, rotary_dim=64, causal=True).build("cpu").run()
    assert sum(name.startswith("append_kv") for name in kernels_planned) == 1


@pytest.mark.parametrize(("version", "empty"), [(2, math.inf), (3, -math.inf)])
def test_rows_without_keys(version, empty):
    q, k = randn(1, 5, 2, 16), randn(1, 2, 2, 16)
    out, lse, *_ = MODULES[version].flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert not out[:, :3].any() and (lse[..., :3] == empty).all() and lse[..., 3:].isfinite().all()

    out, lse, *_ = MODULES[version].flash_attn_func(q, k[:, :0], k[:, :0], return_attn_probs=True)
    assert not out.any() and (lse == math.inf).all()


@pytest.mark.parametrize(
    ("mask", "biases"),
    [
        ({"causal": True}, [0, 1, 2]),
        ({"window_size": (-1, 0)}, [0, 1, 2]),
        ({"window_size": (3, 0)}, [0, 1, 2]),
        ({"window_size": (2, 0)}, [-2, -1, 0]),
        ({}, [-2, -1, 0]),
    ],
)
def test_only_version_twos_plain_causal_mask_shifts_the_alibi_lse(mask, biases):
    q, k = torch.zeros(1, 1, 1, 16).half(), torch.zeros(1, 3, 1, 16).half()
    _, lse, _ = fa2.flash_attn_func(q, k, k, alibi_slopes=torch.ones(1), return_attn_probs=True, **mask)
    assert lse.item() == pytest.approx(math.log(sum(map(math.exp, biases))))


def test_what_each_function_returns():
    q = randn(1, 4, 2, 16)
    for module in MODULES.values():
        assert (
            module.flash_attn_func(q, q, q).shape == module.flash_attn_with_kvcache(q, q, q).shape == q.shape
        )
        assert len(module.flash_attn_func(q, q, q, return_softmax_lse=True)) == 2
    _, _, dropout_mask = fa2.flash_attn_func(q, q, q, return_attn_probs=True)
    assert dropout_mask.numel() == 0
    assert len(fa3.flash_attn_func(q, q, q, return_attn_probs=True)) == 2
    assert len(fa2.flash_attn_with_kvcache(q, q, q, return_softmax_lse=True)) == 2
    assert len(fa3.flash_attn_with_kvcache(q, q, q, return_softmax_lse=True)) == 4


@pytest.mark.parametrize(
    "window",
    [torch.tensor([7, -1]), tuple(torch.tensor([7, -1])), torch.tensor([7, -1]).numpy(), [7, None], (7, -5)],
)
def test_a_window_in_any_form(window):
    call = AttentionCase(version=3, window=(7, -1)).build("cpu")
    call.keywords["window_size"] = window
    call.check(call.run())


def test_length_bounds_may_be_tensors():
    call = AttentionCase(version=2, ragged=True).build("cpu")
    call.keywords |= {name: torch.tensor(call.keywords[name]) for name in ("max_seqlen_q", "max_seqlen_k")}
    call.check(call.run())


def test_inputs_whose_last_stride_is_not_one(kernels_planned):
    call = AttentionCase(version=3, ragged=True, seqused=True).build("cpu")
    for name, value in call.keywords.items():
        if isinstance(value, torch.Tensor):
            call.keywords[name] = torch.stack([value, value], dim=-1)[..., 0]
    call.check(call.run())


def test_cache_seqlens_as_an_int_or_none_in_a_cache_with_spare_rows():
    q, cache = randn(2, 3, 2, 16), randn(5, 9, 2, 16)
    for length in (4, None):
        keys = cache[:2, :length]
        found = fa2.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=length, causal=True)
        assert torch.equal(found, fa2.flash_attn_func(q, keys, keys, causal=True))


def test_ragged_rows_after_the_last_sequence_are_padding():
    call = CacheCase(
        version=3, ragged=True, new_keys=7, rotary_dim=32, causal=True, rotary_seqlens=True
    ).build("cpu")
    for name in "qkv":
        call.keywords[name] = torch.cat([call.keywords[name], randn(200, *call.keywords[name].shape[1:])])
    out, lse, *_ = call.run()
    call.check((out[:-200], lse[:, :-200].contiguous()))


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("fa_version", [2, 3])
@pytest.mark.parametrize("module", MODULES.values())
def test_the_call_that_vllm_makes(module, fa_version, dim):
    case = AttentionCase(
        version=fa_version, ragged=True, seqused=True, page_size=16, causal=True, sinks=True, dim=dim
    )
    call = case.build("cpu")
    given, ones = call.keywords, torch.ones(()).expand(3, case.kv_heads)
    metadata = fa3.get_scheduler_metadata(
        3, case.queries, case.keys, 6, 2, dim, given["seqused_k"], page_size=16
    )
    assert metadata.dtype == torch.int32 and metadata.ndim == 1
    out = torch.empty_like(call.q)
    given |= {"q_descale": ones, "k_descale": ones, "v_descale": ones, "scheduler_metadata": metadata}
    given |= {"out": out, "s_aux": given.pop("sinks"), "return_softmax_lse": given.pop("return_attn_probs")}
    given |= {"fa_version": fa_version, "num_splits": 0, "alibi_slopes": None, "window_size": None}
    given |= {"cp_world_size": 1, "cp_rank": 0, "cp_tot_seqused_k": None}
    found, lse = call.run(module)
    assert found is out
    call.check((out, lse))


def test_the_call_that_sglang_makes():
    """It passes cu_seqlens_k_new without new keys."""
    call = CacheCase(version=3, ragged=True, page_size=1, causal=True, sinks=True, window=(31, 0)).build(
        "cpu"
    )
    call.keywords |= {"cu_seqlens_k_new": ints([0, 5, 9, 40]), "ver": 3, "k_descale": None, "num_splits": 0}
    call.check(call.run())


@pytest.fixture
def asked(monkeypatch):
    """The arguments of each attention call, which does not run."""
    calls = []
    monkeypatch.setattr(attend, "ATTENTION", SimpleNamespace(run=lambda given, new: calls.append(given)))
    return calls


@pytest.mark.parametrize("num_splits", [0, 1, 3])
def test_one_split_over_a_cache_asks_for_batch_invariance(asked, num_splits):
    q = randn(1, 4, 2, 16)
    fa3.flash_attn_with_kvcache(q, q, q, num_splits=num_splits)
    assert asked[0].get("batch_invariant", False) == (num_splits == 1)


def test_a_cache_is_not_copied(asked):
    call = CacheCase(version=2, batch_idx=True).build("cpu")
    call.run()
    assert asked[0]["k"].data_ptr() == call.keywords["k_cache"].data_ptr()


def test_a_cache_has_no_backward_pass():
    q = randn(1, 4, 2, 64).requires_grad_()
    table = torch.zeros(1, 1, dtype=torch.int32)
    out = fa2.flash_attn_with_kvcache(q, *randn(2, 1, 256, 2, 64), cache_seqlens=9, block_table=table)
    with pytest.raises(RuntimeError, match="forward-only with page_table"):
        out.sum().backward()


@pytest.mark.parametrize(("splits", "dim", "dtype"), SHAPES)
def test_combine(splits, dim, dtype):
    check_combine(splits, dim, dtype, "cpu")


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_no_sequences_or_no_tokens(offsets):
    x, offsets = randn(0, 2, 59), ints(offsets)
    options = {"causal": True, "alibi_slopes": torch.ones(len(offsets) - 1, 2), "return_attn_probs": True}
    out, lse, _ = fa2.flash_attn_varlen_func(x, x, x, offsets, offsets, 0, 0, **options)
    assert out.shape == (0, 2, 59) and lse.shape == (2, 0)
