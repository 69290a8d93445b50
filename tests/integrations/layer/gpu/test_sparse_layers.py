"""Layers with `shared_kv` or an indexer, on the kernels."""

import pytest
import torch
from tests.integrations.layer.test_candidates import (  # noqa: F401
    test_later_indexers_choose_among_the_nominated_blocks,
)
from tests.integrations.layer.test_sparse_layers import (  # noqa: F401
    KINDS,
    PAGES,
    inputs,
    ints,
    layer_of,
    prompted,
    tables,
    test_blocks_are_the_same_if_their_scores_come_in_parts,
    test_padding_gives_zeros_and_changes_nothing,
    test_the_stages_in_a_workspace_give_the_result_of_the_call,
)
from tests.support.bad_values import reports_of

from attngen import Batch


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_follows_new_lengths(cuda, kind):
    layer = layer_of(kind, cuda)
    qkv, batch = inputs(layer, 2, cuda), Batch(kv_lens=ints([0, 0], cuda), **tables([0, 1], cuda))
    pool, twin, graph = prompted(layer, cuda), prompted(layer, cuda), torch.cuda.CUDAGraph()
    layer(qkv, batch, pool)
    with torch.cuda.graph(graph):
        found = layer(qkv, batch, pool)
    for step in range(1, 4):
        batch.kv_lens.copy_(ints([50 + step, 39 + step]))
        graph.replay()
        assert found.equal(layer(qkv, batch, twin))


@pytest.mark.parametrize("page", [4 * PAGES, -1])
@pytest.mark.parametrize("sequence", [0, 1], ids=["a prompt", "a step"])
@pytest.mark.parametrize(("kind", "table"), [("indexed", "compressed_page_table"), ("blocks", "page_table")])
def test_a_bad_page_that_only_the_indexer_would_read_gives_nan(device, kind, table, sequence, page):
    layer, rows = layer_of(kind, device), [slice(21), slice(21, None)]
    qkv, given = inputs(layer, 23, device), tables([0, 1], device)
    lengths = {"kv_lens": [100, 90], "prompt_lens": [21], "generation_tokens": 2}
    pools = [prompted(layer, device, 79, 88) for _ in range(2)]
    good = layer(qkv, Batch.from_lengths(**lengths, **given), pools[0])
    given[table][sequence, 0] = page
    found, reported = reports_of(lambda: layer(qkv, Batch.from_lengths(**lengths, **given), pools[1]))
    assert reported and found[rows[sequence]].isnan().all()
    assert found[rows[1 - sequence]].equal(good[rows[1 - sequence]])
