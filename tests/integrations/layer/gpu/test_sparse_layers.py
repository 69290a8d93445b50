"""Layers with `shared_kv` or an indexer, on the kernels."""

import pytest
import torch
from tests.integrations.layer.test_sparse_layers import (  # noqa: F401
    KINDS,
    inputs,
    ints,
    layer_of,
    prompted,
    tables,
    test_blocks_are_the_same_if_their_scores_come_in_parts,
    test_padding_gives_zeros_and_changes_nothing,
    test_the_stages_in_a_workspace_give_the_result_of_the_call,
)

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
