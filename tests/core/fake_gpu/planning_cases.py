"""How attention calls of any size are cut up, and the workspace that takes. Runs on the fake GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.fake_gpu import clean_driver, driver, events, zeros  # noqa: F401

import attngen

# The manual's limits by head size: for any call, and for one that does without splitting its keys.
MOST_BYTES = {64: (36_000_000, 9_000_000), 128: (36_000_000, 9_000_000), 256: (70_000_000, 14_000_000)}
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


def planned_bytes(arguments):
    return attngen.workspace_size(attngen.paged_attention, **arguments)


def launches(arguments, workspace_bytes=None):
    """Each launch as its family, or as "combine"."""
    driver.fake_take_log()
    workspace = None if workspace_bytes is None else torch.empty(workspace_bytes, dtype=torch.uint8)
    attngen.paged_attention(**arguments, workspace=workspace)
    names = (name for name, *_ in events("launch"))
    return ["combine" if name.endswith("_combine") else name.partition("_")[0] for name in names]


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
        (4, 4096, 4096, ["prefill"]),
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
    assert planned <= most
    with_plan, with_less = launches(arguments, planned), launches(arguments, most_unsplit)
    assert with_plan == launches(arguments)
    assert set(with_less) - {"combine"} == set(with_plan) - {"combine"} != set()
