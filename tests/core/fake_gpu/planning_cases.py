"""How attention calls of any size are cut up, and the workspace that takes. Runs on the fake GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.fake_gpu import clean_driver, driver, events, zeros  # noqa: F401

import attngen

# The manual's limits by head size: for a call that stages no keys, and for one that splits none either.
MOST_BYTES = {
    64: (40_000_000, 9_000_000),
    128: (40_000_000, 9_000_000),
    256: (70_000_000, 14_000_000),
    512: (70_000_000, 18_000_000),
}
MOST_STAGING_BYTES = 256_000_000
PAGE = 16


def call(batch, queries, keys, kv_heads=8, ratio=4, dim=128, ragged=False):
    """Nothing runs, so the tensors are left unwritten, and take no memory."""
    q = torch.empty(batch, queries, kv_heads * ratio, dim, dtype=torch.bfloat16)
    cache = zeros(1, PAGE, kv_heads, dim)
    arguments = {
        "q": q.flatten(0, 1) if ragged else q,
        "k_cache": cache,
        "v_cache": cache,
        "page_table": torch.empty(batch, -(-keys // PAGE), dtype=torch.int32),
        "kv_lens": zeros(batch, dtype=torch.int32),
        "causal": True,
    }
    if ragged:
        arguments |= {"cu_seqlens_q": zeros(batch + 1, dtype=torch.int32), "max_seqlen_q": queries}
    return arguments


def mixed(batch, queries, keys, **more):
    """Its tokens would let any request be short."""
    arguments = call(batch, queries, keys, ragged=True, **more)
    return arguments | {"q": arguments["q"][: (batch - 1) * queries]}


def planned_bytes(arguments):
    return attngen.workspace_size(attngen.paged_attention, **arguments)


def launches(arguments, workspace_bytes=None):
    """Each launch as its family, or as its entry point."""
    driver.fake_take_log()
    workspace = None if workspace_bytes is None else torch.empty(workspace_bytes, dtype=torch.uint8)
    attngen.paged_attention(**arguments, workspace=workspace)
    words = (name.split("_") for name, *_ in events("launch"))
    return [last if last in ("combine", "stage", "gather") else first for first, *_, last in words]


def spread(most):
    """Numbers up to `most`, of every magnitude."""
    return st.integers(0, most.bit_length() - 1).flatmap(
        lambda bit: st.integers(1 << bit, min(2 << bit, most))
    )


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "expected"),
    [
        (1, 128, 65536, ["prefill", "combine"]),
        (1, 128, 128, ["prefill"]),
        (4, 1024, 1024, ["prefill"]),
        (2, 2048, 16384, ["agenda", "stage", "prefill", "combine"]),
        (1, 1, 128, ["decode"]),
        (1, 1, 1024, ["decode"]),
        (1, 1, 32768, ["decode", "combine"]),
        (64, 1, 4096, ["decode", "combine"]),
    ],
)
def test_a_second_kernel_runs_only_where_it_is_needed(batch, queries, keys, expected):
    assert launches(call(batch, queries, keys)) == expected


def test_keys_stay_whole_with_less_workspace_or_for_batch_invariance():
    arguments = call(1, 128, 65536)
    assert launches(arguments, planned_bytes(arguments)) == ["prefill", "combine"]
    assert launches(arguments, planned_bytes(arguments) - 1) == launches(arguments, 4) == ["prefill"]
    assert launches(arguments | {"batch_invariant": True}) == ["prefill"]


def test_a_mixed_step_gives_up_staging_and_then_the_agenda_for_lack_of_workspace():
    arguments = mixed(8, 2048, 16384)
    around = ["decode", "prefill", "combine", "combine"]
    assert launches(arguments) == ["agenda", "prefill", "stage", "prefill", *around]
    assert launches(arguments, planned_bytes(arguments) - 1) == ["agenda", "prefill", *around]
    assert launches(arguments, MOST_BYTES[128][1]) == ["prefill", "decode", "combine"]


def test_prefixes_are_shared_only_where_enough_could_be_saved():
    shared = ["gather", "agenda", "decode", "prefill", "combine", "combine"]
    for keys, expected in [(128, ["decode"]), (8192, shared)]:
        arguments = call(64, 1, keys) | {"shared_prefixes": zeros(64, 2, dtype=torch.int32)}
        assert launches(arguments) == expected


def test_decode_is_not_launched_where_no_request_can_be_short():
    assert launches(call(32, 16, 8192, ragged=True)) == ["agenda", "prefill", "combine"]
    assert "decode" in launches(mixed(32, 16, 8192))


def test_a_brief_mixed_step_takes_one_launch():
    assert launches(mixed(3, 200, 600)) == ["prefill"]
    assert launches(mixed(3, 200, 60000, kv_heads=1) | {"window": (511, 0)}) == ["prefill"]
    assert "decode" in launches(mixed(3, 200, 600) | {"batch_invariant": True})


def test_fresh_prompts_are_not_planned_unless_decoding_could_be_much_of_the_work():
    assert launches(mixed(4, 2400, 2400)) == ["prefill"]
    assert launches(mixed(60, 2400, 2400))[:3] == ["agenda", "prefill", "decode"]


def test_an_fp8_cache_of_size_512_is_staged_after_a_pass_for_each_half_of_v():
    arguments = mixed(3, 2048, 8192, kv_heads=2, dim=512)
    arguments |= dict.fromkeys(("k_cache", "v_cache"), zeros(1, PAGE, 2, 512, dtype=torch.float8_e4m3fn))
    assert launches(arguments)[:5] == ["agenda", "prefill", "prefill", "stage", "prefill"]


def test_shared_prefixes_are_refused_beside_what_makes_requests_unlike():
    arguments = call(64, 1, 8192) | {"shared_prefixes": zeros(64, 2, dtype=torch.int32)}
    for name, value in {"batch_invariant": True, "chunk_size": 64, "kv_starts": arguments["kv_lens"]}.items():
        with pytest.raises(ValueError, match=f"shared_prefixes and {name} exclude each other"):
            launches(arguments | {name: value})


@settings(max_examples=400)
@given(
    st.tuples(spread(512), spread(4096), spread(1 << 17)).filter(
        lambda sizes: sizes[0] * sizes[1] <= 1 << 14
    ),
    st.sampled_from([1, 2, 3, 8]),
    st.integers(1, 16),
    st.sampled_from(list(MOST_BYTES)),
    st.booleans(),
)
def test_any_call_launches_within_the_workspace_that_the_manual_states(sizes, kv_heads, ratio, dim, ragged):
    arguments, (most, most_unsplit) = call(*sizes, kv_heads, ratio, dim, ragged), MOST_BYTES[dim]
    planned = planned_bytes(arguments)
    with_plan, with_less = launches(arguments, planned), launches(arguments, most_unsplit)
    assert planned <= (MOST_STAGING_BYTES if "stage" in with_plan else most)
    assert with_plan == launches(arguments)
    assert ("agenda" in launches(arguments, most)) == ("agenda" in with_plan) or "stage" in with_plan
    assert set(with_less) & {"prefill", "decode"} == set(with_plan) & {"prefill", "decode"} != set()
