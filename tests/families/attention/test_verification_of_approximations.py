"""The checks of 8-bit attention and of skip-softmax allow what those may do, and little more."""

import pytest
import torch

from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify
from attngen._families.attention.reference import evaluate

FP8 = Case(
    ((40, 300), (3, 2), (2, 0)), dtype="fp8", dim=32, heads=4, q_scales="head", cache_scales="sequence"
)
SAGE = FP8.but(dtype="int8", sage="qkV", sage_block=(7, 16), ragged_q=True, padded=True)
SKIPPING = Case(((70, 1500),), dim=32, heads=2, skip_softmax=(0.5, 0.5), return_softmax="lse")


@pytest.mark.parametrize(
    "case",
    [
        FP8.but(layout="packed_qkv", lengths=((40, 40), (9, 9)), out_dtype="fp16"),
        FP8.but(layout="contiguous_q_kv", out_dtype="fp8", bias="same", q_scales_by_kv_head=True),
        FP8.but(layout="q_paged_kv", out_dtype="nvfp4", fast_fp8=True, return_softmax="stats"),
        SAGE,
        SAGE.but(ragged_q=False, ragged_kv=True, sage="kv", backend="portable"),
        SKIPPING.but(dtype="fp8", sinks=True),
    ],
    ids=repr,
)
def test_the_cpu_path_passes(case):
    verify(Call(case, "cpu"))


def test_weights_in_e4m3_pass_only_for_hopper(monkeypatch):
    softmax = evaluate.softmax

    def rounding(scores, sinks):
        weights, maximum, total = softmax(scores, sinks)
        step = total[..., None].clamp(min=1) * 256
        return (weights * step).to(torch.float8_e4m3fn).float() / step, maximum, total

    case = FP8.but(out_dtype="fp16")
    hopper, portable = (Call(case.but(backend=name), "cpu") for name in ("hopper", "portable"))
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "softmax", rounding)
        results = hopper.run(), portable.run()
    compare(hopper, *results[0])
    with pytest.raises(Mismatch):
        compare(portable, *results[1])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q_scale", lambda scale: scale.flip(0)),
        ("v_scale", lambda scale: scale * 1.06),
        ("kv_lens", lambda lengths: lengths - (lengths > 9).int()),
        ("sage", lambda sage: sage._replace(k=sage.k.roll(1, 1))),
        ("sage", lambda sage: sage._replace(v=sage.v.flip(0))),
    ],
)
def test_a_scale_or_a_key_that_is_off_is_caught(name, spoil):
    call = Call(SAGE, "cpu")
    with pytest.raises(Mismatch):
        compare(call, *call.run(**{name: spoil(call.options[name])}))


def test_cases_for_skip_softmax_skip_and_too_much_of_it_is_caught():
    call = Call(SKIPPING, "cpu")
    verify(call)
    total, skipped = call.options["skip_counts"].tolist()
    assert skipped > total / 4
    with pytest.raises(Mismatch, match="out"):
        compare(call, *call.run(skip_softmax=1500.0))
