"""Prompts over lists of key blocks, on the kernels that sort or invert the lists."""

import pytest
import torch
from tests.support.bad_values import assert_reported, reports_of

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.comparison import compare, verify

PROMPTS = Case(((300, 1500), (1, 700), (260, 900)), layout=PAGED, ragged_q=True, key_block_size=64)
KERNELS = {"sequence": "_listed_", "query": "query_lists"}
OPTIONS = {"sequence": "key_blocks", "query": "query_key_blocks"}


def call_of(case, device):
    call = Call(case, device)
    if device.type == "cuda":
        assert any(KERNELS[case.key_lists] in name for name in call.explain())
    return call


@pytest.mark.parametrize("lists", KERNELS)
@pytest.mark.parametrize("changes", [{"causal": False}, {"window": (333, 0)}, {"chunk_size": 200}], ids=str)
def test_lists_beside_the_usual_masks(device, lists, changes):
    verify(call_of(PROMPTS.but(key_lists=lists, return_softmax="stats", **changes), device))


@pytest.mark.parametrize("lists", KERNELS)
@pytest.mark.parametrize("changes", [{"alibi": "head"}, {"bias": "same"}, {"tree_words": 1}], ids=str)
def test_rules_by_key_follow_small_blocks(device, backend, lists, changes):
    verify(Call(PROMPTS.but(key_lists=lists, key_block_size=4, backend=backend, **changes), device))


@pytest.mark.parametrize(("lists", "size", "keys"), [("sequence", 4, 140_000), ("query", 64, 530_000)])
def test_more_blocks_than_shared_memory_counts_at_once(device, lists, size, keys):
    call = Call(Case(((260, keys),), layout=PAGED, heads=1, kv_heads=1, dim=64, page_size=256), device)
    leading = (1, 260, 1) if lists == "query" else (1, 1)
    ends = torch.cat([torch.arange(20), keys // size - torch.arange(20), torch.arange(20) + 2**15 - 10])
    blocks = ends[torch.rand(*leading, len(ends)).argsort()[..., :30]]
    call.options |= {OPTIONS[lists]: blocks.int().to(device), "key_block_size": size}
    verify(call)


@pytest.mark.parametrize("share", [0.7, 0.4, 0.15])
def test_a_smaller_workspace_takes_more_passes_for_the_same_bits(cuda, share):
    call = call_of(PROMPTS.but(key_lists="query", heads=48, kv_heads=3), cuda)
    whole = call.run(out=None)[0]
    workspace = torch.full((int(share * call.workspace_size()),), 255, dtype=torch.uint8, device=cuda)
    out = call.run(out=None, workspace=workspace)[0]
    compare(call, out)
    assert out.equal(whole)


@pytest.mark.parametrize("lists", KERNELS)
@pytest.mark.parametrize("fault", ["twice", "page"])
def test_a_bad_value_spoils_the_queries_of_its_list(cuda, lists, fault):
    call = Call(PROMPTS, cuda)  # every key is in use, so any list may be laid over it
    rows = len(call.q) if lists == "query" else PROMPTS.batch
    blocks = torch.tensor([5, 0, -1, -1], dtype=torch.int32, device=cuda).repeat(rows, 2, 1)
    row = 7 if lists == "query" else 0
    blocks[row, 1, 2] = 23  # which only the last queries of the first request can see
    options = {OPTIONS[lists]: blocks, "key_block_size": 64, "out": None}
    clean = call.run(**options)[0]
    if fault == "twice":
        blocks[row, 1, 3] = 23
    else:
        call.options["page_table"][0, 23 * 4 + 1] = -9
    (out, _), reports = reports_of(lambda: call.run(**options))
    assert_reported(reports, *((OPTIONS[lists], 0, 23) if fault == "twice" else ("page_table", 0, -9)))
    clean[row if lists == "query" else slice(300), 4:] = torch.nan
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)
