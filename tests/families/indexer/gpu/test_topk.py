import math

import pytest
import torch

from attngen._families.indexer.cases.topk import DISTRIBUTIONS, TopkCase
from attngen._families.indexer.reference import topk as reference
from attngen.indexer import topk


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_rules_on_small_rows(device):
    rows = [
        [1, 3, 3, 3, 3, 9],
        [math.nan, 2, -math.inf, math.inf, -math.nan, -math.inf],
        [-0.0, 0.0, -0.0, 0.0, 0.0, -1],
        [math.nan] * 6,
    ]
    counts = indices([-1] * 4, device)
    found = topk(torch.tensor(rows, device=device), 3, counts_out=counts)
    assert found.tolist() == [[1, 2, 5], [1, 3, -1], [0, 1, 2], [-1, -1, -1]]
    assert counts.tolist() == [3, 2, 3, 0]


def test_ranges_and_what_results_are_called(device):
    scores = torch.arange(8.0, device=device).expand(2, 8)
    ranges = {"starts": indices([2, 5], device), "ends": indices([7, 6], device)}
    pages = {"page_table": indices([[9, 4], [7, -1]], device), "page_size": 4}
    assert topk(scores, 2, **ranges).tolist() == [[5, 6], [5, -1]]
    assert topk(scores[:, :3], 2, **ranges, compressed=True).tolist() == [[3, 4], [5, -1]]
    assert topk(scores, 2, **ranges, relative=True).tolist() == [[3, 4], [0, -1]]
    assert topk(scores, 2, **ranges, **pages).tolist() == [[39, 16], [28, -1]]
    assert topk(scores, 2, **ranges, **pages, sequences=indices([0, 0], device)).tolist() == [
        [39, 16],
        [36, -1],
    ]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("shape", [(70, 32768), (3, 131072), (1, 300000)], ids=str)
def test_hard_distributions_are_exact(device, distribution, shape):
    for dtype in (torch.float32, torch.bfloat16):
        TopkCase(dtype, shape, distribution=distribution).check(device)


@pytest.mark.parametrize("columns", [32768, 70000])
def test_k_near_the_length(device, columns):
    for k in (columns - 1, columns, columns + 1):
        TopkCase(shape=(2, columns), k=k, distribution="equal").check(device)


def test_results_may_not_overlap_the_inputs(device):
    scores, ends = torch.ones(2, 4, device=device), indices([4, 4], device)
    with pytest.raises(ValueError, match="out is written, so it must not overlap scores"):
        topk(scores, 4, out=scores.view(torch.int32))
    with pytest.raises(ValueError, match="counts_out is written, so it must not overlap ends"):
        topk(scores, 2, ends=ends, counts_out=ends)


def test_no_rows_and_no_columns(device):
    assert topk(torch.zeros(0, 5, device=device), 3).shape == (0, 3)
    assert topk(torch.zeros(2, 0, device=device), 3).tolist() == [[-1] * 3] * 2


def test_more_rows_than_a_grid_is_high(device):
    TopkCase(shape=(70_000, 9), k=2).check(device)


def test_offsets_past_32_bits(cuda):
    scores = torch.empty(2**31 + 999, dtype=torch.bfloat16, device=cuda).as_strided((3, 999), (2**30, 1))
    scores.normal_()
    assert torch.equal(topk(scores, 50), reference.topk(scores.contiguous(), 50))


def test_a_graph_follows_new_lengths_and_repeats_itself(cuda):
    scores, ends = torch.randn(40, 131072, device=cuda).round(decimals=1), indices([0] * 40, cuda)
    topk(scores, 2048, ends=ends)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = topk(scores, 2048, ends=ends)
    for longest in (3000, 40_000, 131072):
        expected = reference.topk(scores, 2048, ends=ends.random_(longest + 1))
        for _ in range(20):
            graph.replay()
            assert torch.equal(found, expected)
