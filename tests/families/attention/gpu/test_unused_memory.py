"""Empty rows, empty requests, and memory that is not in use."""

import math

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify

PAGED = "q_paged_kv"


@pytest.mark.parametrize("window", [None, (20, 0)], ids=["causal", "window"])
@pytest.mark.parametrize(
    "storage",
    [
        {"layout": PAGED},
        {"layout": PAGED, "page_size": 2},
        {"layout": PAGED, "page_size": 256, "padded": True},
        {"layout": PAGED, "kv_dtype": "fp8"},
        {"layout": PAGED, "kv_dtype": "e5m2", "dtype": "fp16"},
        {"layout": PAGED, "kv_dtype": "nvfp4"},
        {"padded": True},
        {"padded": True, "ragged_q": True, "ragged_kv": True, "dim": 72, "strided": True},
    ],
    ids=["pages", "small_pages", "padded_pages", "fp8", "e5m2", "nvfp4", "padded", "ragged"],
)
def test_filler_changes_no_bit(device, backend, queries, storage, window):
    lengths = tuple((queries, keys) for keys in (1, 17, 45, 777))
    case = Case(lengths, window=window, return_softmax="lse", backend=backend, **storage)
    out, lse = verify(Call(case.but(filler=0.0), device))
    owned = slice(3, -3) if case.ragged_q else slice(None)
    for filler in (math.nan, math.inf):
        poisoned_out, poisoned_lse = Call(case.but(filler=filler), device).run()
        assert torch.equal(poisoned_out[owned], out[owned]), filler
        assert torch.equal(poisoned_lse[owned], lse[owned]), filler


@pytest.mark.parametrize("layout", ["separate_q_k_v", PAGED])
@pytest.mark.parametrize("tokens", [5, 300])
def test_rows_that_see_no_key(device, backend, layout, tokens):
    call = Call(Case(((tokens, 2),), layout=layout, return_softmax="lse", backend=backend), device)
    out, lse = verify(call)
    first_value = call.v[int(call.options["page_table"][0, 0]) if layout == PAGED else 0, 0]
    assert not out[0, :-2].any()
    assert (lse[0, :-2] == -math.inf).all()
    assert torch.equal(out[0, -2], first_value.repeat_interleave(4, dim=0))


@pytest.mark.parametrize("mode", ["lse", "stats"])
def test_a_row_with_only_a_sink_reports_its_logit(device, backend, queries, mode):
    call = Call(Case(((queries, 0), (queries, 9)), sinks=True, return_softmax=mode, backend=backend), device)
    _, softmax = verify(call)
    sinks = call.options["sinks"]
    expected = sinks if mode == "lse" else torch.stack([sinks, sinks.isfinite().float()], dim=-1)
    torch.testing.assert_close(softmax[0, 0], expected, rtol=2**-22, atol=0)


@pytest.mark.parametrize("kv_lens", [(0, 33, 0, 1), (0, 9000, 0, 1), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("table_width", [None, 2048])
def test_requests_without_keys(device, backend, kv_lens, table_width):
    case = Case(tuple((1, keys) for keys in kv_lens), layout=PAGED, return_softmax="lse", backend=backend)
    call = Call(case, device)
    if table_width:  # room for many splits
        table = call.options["page_table"]
        call.options["page_table"] = torch.nn.functional.pad(
            table, (0, table_width - table.shape[1]), value=-1
        )
    out, lse = verify(call)
    assert not out[::2].any()
    assert (lse[::2] == -math.inf).all()


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("storage", [{"ragged_kv": True}, {"layout": PAGED}], ids=["ragged", "paged"])
def test_requests_without_queries(device, backend, storage, bounded):
    lengths = ((1, 9), (0, 4), (0, 0), (1, 20), (0, 7))
    out, _ = verify(Call(Case(lengths, ragged_q=True, bounded=bounded, backend=backend, **storage), device))
    assert len(out) == 2


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 300, 0)])
def test_empty_tensors(device, backend, batch, tokens, keys):
    q = torch.ones(batch, tokens, 8, 128, dtype=torch.bfloat16, device=device)
    k, out = q.new_ones(batch, keys, 2, 128), torch.full_like(q, math.nan)
    _, lse = attngen.attention(q, k, k, return_softmax="lse", out=out, backend=backend)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:-1], -math.inf, device=device))


@pytest.mark.parametrize("page_size", [2, 16])
@pytest.mark.parametrize("entry", [2**31 - 1, -(2**31)])
def test_unused_table_entries_may_hold_anything(device, backend, queries, page_size, entry):
    lengths = tuple((queries, keys) for keys in (0, 16, 45, 1000))
    case = Case(
        lengths, layout=PAGED, page_size=page_size, unused_page=entry, window=(70, 0), backend=backend
    )
    verify(Call(case, device))
