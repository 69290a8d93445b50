"""The kernel checks themselves: they must catch small faults, and reach what they claim to."""

import json
import math

import pytest
import torch

from attngen._core.verifying.verdicts import Mismatch, check_all
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import CACHE_LAYOUTS, Case
from attngen._families.attention.cases.comparison import compare, verify
from attngen._families.attention.cases.coverage import FAMILIES, calls_for, pattern_calls
from attngen._families.attention.cases.pattern_sampling import PATTERNS
from attngen._families.attention.cases.sampling import Sampler
from attngen._harness.gated import on_trial

PAGED = "q_paged_kv"
CASE = Case(
    ((3, 2), (5, 900), (2, 0)), layout=PAGED, dim=32, ragged_q=True, padded=True, return_softmax="lse"
)


@pytest.mark.parametrize(("out_dtype", "keys"), [("same", 900), ("fp8", 100), ("nvfp4", 100)])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_one_lost_key_in_a_long_sequence_is_caught_beside_short_ones(dtype, out_dtype, keys):
    case = CASE.but(lengths=((3, 2), (5, keys), (2, 0)))
    call = Call(case.but(dtype=dtype, out_dtype=out_dtype, causal=False, return_softmax=None), "cpu")
    verify(call)
    lost = call.options["kv_lens"] - torch.tensor([0, 1, 0], dtype=torch.int32)
    with pytest.raises(Mismatch, match=r"in sequences 1\. Sequence 1"):
        compare(call, *call.run(kv_lens=lost))


def test_a_failure_names_the_place_and_a_case_that_can_be_run_again():
    call = Call(CASE, "cpu")
    out, lse = call.run()
    out[9:11, 2, 8:16] = math.nan
    with pytest.raises(Mismatch, match=r"16 NaN.*Sequence 1: rows 1-2; heads 2; channels 8-15") as failure:
        compare(call, out, lse)
    assert repr(eval(str(failure.value).splitlines()[0])) == repr(CASE)


@pytest.mark.parametrize(
    ("row", "message"), [(0, "belong to no sequence"), (3, "sequences 0"), (-4, "sequences 2")]
)
def test_rows_without_keys_must_be_exactly_zero_and_others_untouched(row, message):
    call = Call(CASE, "cpu")
    out, lse = call.run()
    out[row, 0, 0] = 1e-20
    with pytest.raises(Mismatch, match=message):
        compare(call, out, lse)


def test_a_write_past_a_head_is_caught():
    call = Call(CASE.but(strided=True), "cpu")
    out, lse = call.run()
    out.as_strided((33,), (1,))[32] = 0
    with pytest.raises(Mismatch, match="bytes around out"):
        compare(call, out, lse)


@pytest.mark.parametrize("mode", ["lse", "stats"])
@pytest.mark.parametrize("spoil", [lambda x: x * 1.05, lambda x: x.nan_to_num(neginf=-1e30)])
def test_wrong_softmax_figures_are_caught(mode, spoil):
    call = Call(CASE.but(return_softmax=mode), "cpu")
    out, softmax = call.run()
    with pytest.raises(Mismatch, match=r"LSE|stats"):
        compare(call, out, spoil(softmax))


@pytest.mark.parametrize("cache_layout", CACHE_LAYOUTS)
def test_only_tokens_in_use_hold_numbers(cache_layout):
    call = Call(CASE.but(window=(10, 0), kept_tokens=4, cache_layout=cache_layout), "cpu")
    assert call.q.isfinite().all(-1).all(-1).sum() == 3 + 5 + 2
    for cache in (call.k, call.v):
        assert cache.isfinite().any(-1).any(-1).sum() == 2 + (4 + 10 + 5)


@pytest.fixture(scope="module")
def kernels(library_dir):
    listed = json.loads((library_dir / "manifest.json").read_text())["kernels"]
    return [kernel for kernel in listed if kernel["family"] in FAMILIES]


def test_cases_reach_the_kernel_that_they_are_drawn_for(kernels):
    assert kernels
    for kernel in kernels[:: max(1, len(kernels) // 12)]:
        with on_trial(kernel):
            for call in calls_for(kernel, "cpu"):
                assert kernel["name"] in call.explain(kernel["sm"]), call.case


def test_every_kernel_meets_each_head_ratio_and_empty_sequences(kernels):
    for kernel in kernels:
        sampler, example = Sampler(kernel), kernel["examples"][0]
        cases = [sampler.case(example, index) for index in range(12)]
        ratios = {ratio for ratio in (1, 3, 4, 7, 16, 32) if ratio <= example.get("rows", ratio)}
        assert ratios <= {case.heads // case.kv_heads for case in cases}
        assert all(0 in side for side in zip(*(pair for case in cases for pair in case.lengths), strict=True))


def test_a_kernel_meets_each_of_its_patterns_alone(kernels):
    fields = ("chunk_size", "key_ranges", "mask", "bias", "distance_reach", "token_sinks", "key_lists")
    field_of = dict(zip(PATTERNS, fields, strict=True))
    patterned = [kernel for kernel in kernels if any(example["bias"] for example in kernel["examples"])]
    for kernel in patterned[:: max(1, len(patterned) // 2)]:
        cases = [call.case for call in pattern_calls(kernel, "cpu")]
        given = {
            tuple(field for field in fields if getattr(case, field) is not getattr(CASE, field))
            for case in cases
        }
        served = {
            (field_of[name],) for example in kernel["examples"] for name in PATTERNS if example.get(name)
        }
        assert served < given, kernel["name"]


@pytest.mark.parametrize("lists", ["sequence", "query"])
def test_only_listed_blocks_hold_numbers_and_have_pages(lists):
    call = Call(Case(((2, 1600),), layout=PAGED, dim=32, key_lists=lists), "cpu")
    verify(call)
    entries = call.options["key_blocks" if lists == "sequence" else "query_key_blocks"].movedim(-2, 0)
    by_head = [{block for block in blocks.flatten().tolist() if 0 <= block < 100} for blocks in entries]
    assert call.k.isfinite().all(-1).sum((0, 1)).tolist() == [16 * len(blocks) for blocks in by_head]
    assert set((call.options["page_table"][0] >= 0).nonzero().flatten().tolist()) == set.union(*by_head)


@pytest.mark.parametrize(
    ("pattern", "name", "spoil"),
    [
        ({"chunk_size": 100}, "chunk_size", lambda size: size // 2),
        ({"key_ranges": "spans"}, "key_ranges", lambda ranges: ranges - torch.tensor([0, 1]).int()),
        ({"mask": "bits"}, "mask", lambda mask: mask._replace(bits=mask.bits & ~(1 << 31))),
        (
            {"bias": "same"},
            "bias",
            lambda bias: torch.cat([bias[:, :, :-1], 0 * bias[:, :, :1].nan_to_num()], 2),
        ),
        ({"distance_reach": 3}, "distance_bias", lambda table: table[:, 1:-1]),
        ({"key_lists": "sequence"}, "key_blocks", lambda lists: lists[..., 1:]),
    ],
)
def test_a_pattern_that_is_slightly_off_is_caught(pattern, name, spoil):
    call = Call(Case(((60, 280),), layout=PAGED, dim=32, **pattern), "cpu")
    verify(call)
    with pytest.raises(Mismatch):
        compare(call, *call.run(**{name: spoil(call.options[name])}))


@pytest.mark.parametrize("narrowing", [{"window": (5, 0)}, {"chunk_size": 8}], ids=str)
def test_one_sequences_key_ranges_make_no_keys_of_another_be_read(narrowing):
    case = Case(((1, 900),), repeat=4, layout=PAGED, dim=32, key_ranges="scattered", **narrowing)
    assert verify(Call(case, "cpu"))[0].isfinite().all()


def test_a_kernels_faults_are_reported_together_and_an_error_ends_its_cases():
    def raising(error):
        def check():
            raise error

        return check

    checks = [
        ("first", lambda: None),
        ("second", raising(Mismatch("second is off"))),
        ("third", raising(RuntimeError("illegal access"))),
        ("fourth", raising(Mismatch("never run"))),
    ]
    check_all("kernel", checks[:1])
    with pytest.raises(Mismatch) as raised:
        check_all("kernel", checks)
    expected = ["kernel fails cases .FE", "third", "  RuntimeError: illegal access", "second is off"]
    assert str(raised.value).splitlines() == expected
