"""Pooling on the CPU path, against a loop over one group at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.latent_batches import ints
from tests.support.parity import assert_same_verdict, spoiled_calls

import attngen
from attngen import indexer, mla
from attngen._core.verifying.twins import Arena
from attngen._families.pooling.cases.compress_kv import CompressCase

pytestmark = pytest.mark.usefixtures("cpu_path")

DIM = 8


def pooled(values, gates, bias, ratio, overlap):
    rows = []
    for group in range(len(values) // ratio):
        entries = [(token, DIM * overlap) for token in range(group * ratio, (group + 1) * ratio)]
        entries += [(token - ratio, 0) for token, _ in entries if overlap and group]
        weights = [
            (gates[token] + bias[token % ratio])[first : first + DIM].exp() for token, first in entries
        ]
        terms = [values[token, first : first + DIM] for token, first in entries]
        rows.append(sum(map(torch.mul, weights, terms)) / sum(weights))
    return torch.stack(rows) if rows else values.new_empty(0, DIM)


@given(
    ratio=st.integers(1, 5),
    overlap=st.booleans(),
    is_gated=st.booleans(),
    steps=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=6),
)
def test_any_chunks_and_rejected_drafts_leave_the_rows_of_one_pass(ratio, overlap, is_gated, steps):
    torch.manual_seed(0)
    width, total = DIM << overlap, sum(real for real, _ in steps)
    values, gates = torch.randn(2, total, width, dtype=torch.float64)
    gates, bias = gates * is_gated, torch.randn(ratio, width) * is_gated
    cache, table = torch.full((40, 2, 1, DIM), torch.nan, dtype=torch.float64), torch.randperm(40).int()[None]
    ring = (ratio << overlap) + 2
    options = {"ratio": ratio, "overlap": overlap, "rewind": 3, "gate_bias": bias if is_gated else None}
    options["state"] = torch.full((ring, 1, 1, width << is_gated), torch.nan, dtype=torch.float64)
    options["state_page_table"], done = torch.randperm(ring).int()[None], 0
    for real, rejected in steps:
        new = [
            torch.cat([x[done : done + real], torch.randn(rejected, width)])[None] for x in (values, gates)
        ]
        lengths = ints([done + real + rejected])
        attngen.compress_kv(new[0], new[1] if is_gated else None, cache, table, lengths, **options)
        done += real
    found = cache[table[0].long()].view(-1, DIM)[: total // ratio]
    torch.testing.assert_close(found, pooled(values, gates, bias, ratio, overlap))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_row_is_normalised_and_rotated_to_its_first_token(interleaved):
    values, weight, rope = torch.randn(1, 7, 32), torch.randn(32), attngen.rope.plain(16, 4)
    cache, out = torch.zeros(1, 4, 1, 32), torch.zeros(1, 7, 32)
    options = {"state": torch.empty(1, 2, 1, 32), "state_page_table": ints([[0]]), "out": out}
    options |= {"norm_eps": 0.1, "norm_weight": weight, "rope": rope, "rope_interleaved": interleaved}
    attngen.compress_kv(values, None, cache, ints([[0]]), ints([7]), ratio=3, rope_start=8, **options)

    rows = torch.nn.functional.rms_norm(values[0, :6].view(2, 3, 32).mean(1), [32], weight, 0.1)
    torch.testing.assert_close(out[0, [2, 5]], rows)
    rows[:, 8:] = attngen.rope.rotate(rows[:, None, 8:], rope, ints([0, 3]), rope_interleaved=interleaved)[
        :, 0
    ]
    torch.testing.assert_close(cache[0, :2, 0], rows)
    assert not cache[0, 2:].any() and not out[0, [0, 1, 3, 4, 6]].any()


@pytest.mark.parametrize(
    ("dim", "size", "options"),
    [
        (512, 584, {}),
        (512, 528, {"scales_after": "row"}),
        (512, 288, {"scales_after": "page"}),
        (128, 132, {"power_of_two": True}),
        (64, 36, {}),
        (256, 260, {}),
    ],
)
def test_a_quantised_cache_gets_the_bytes_of_its_own_append(dim, size, options):
    rows, paging = torch.randn(1, 20, dim).bfloat16(), (ints([[1, 0]]), ints([20]))
    found, expected = torch.zeros(2, 2, 16, 1, size, dtype=torch.uint8)
    attngen.compress_kv(rows, None, found, *paging, ratio=1, **options)
    if dim == 512:
        mla.append(rows, None, expected, *paging, **options)
    else:
        indexer.append(rows, expected, *paging, **options)
    assert torch.equal(found, expected) and found.any()


def a_call(**changes):
    return CompressCase(**{"row": (32, 0), "has_out": True} | changes).steps(Arena("cpu"))[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewind": 1}, "must span 8 slots"),
        ({"state": None, "state_page_table": None}, "needs state"),
        ({"rope_start": 17}, "from rope_start, 17"),
        ({"scales_after": "row"}, "scales_after needs a packed cache"),
        ({"power_of_two": True}, "needs a cache of the indexer"),
        ({"gates": None}, "gate_bias needs gates"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(library_dir, changes, message):
    call = a_call() | changes
    with pytest.raises(ValueError, match=message):
        attngen.compress_kv(**call)
    with pytest.raises(ValueError, match=message):
        attngen.explain(attngen.compress_kv, **call, sm=90)


@pytest.mark.parametrize("name", ["page_table", "state_page_table", "kv_lens", "cu_seqlens_q"])
def test_the_cpu_path_refuses_a_bad_value_before_it_writes(name):
    call = a_call()
    call[name][-1] = 10**6
    with pytest.raises(ValueError, match=name):
        attngen.compress_kv(**call)
    assert all(call[written].isnan().all() for written in ("cache", "state", "out"))


CALLS = [
    a_call(),
    a_call(row=(512, 288), ragged=False, ratio=2, overlap=False),
    a_call(row=(32, 36), gates=None),
]


@given(spoiled_calls([(attngen.compress_kv, call) for call in CALLS]))
def test_the_cpu_path_and_the_library_refuse_the_same_calls(library_dir, call):
    assert_same_verdict(*call, value_errors=["given by kv_lens", "pages in use", "cu_seqlens_q gives"])
