"""The gated norm at the edges of its sizes and values."""

import math

import pytest
import torch

from attngen import reference
from attngen.linear import gated_norm


@pytest.fixture
def normal(device):
    return lambda *shape: torch.randn(shape, device=device).bfloat16()


def test_squares_beyond_fp16_and_gates_far_out(device):
    x = torch.tensor([[60000.0, -60000, 60000, 60000], [0, 0, 0, 0]], dtype=torch.float16, device=device)
    gate = torch.tensor([-60000.0, 200, 0, 60000], dtype=torch.float16, device=device).expand(2, 4)
    assert gated_norm(x, gate, eps=1e-6).tolist() == [[0, -200, 0, 60000], [0] * 4]
    assert gated_norm(x, gate, eps=1e-6, activation="sigmoid").tolist() == [[0, -1, 0.5, 1], [0] * 4]


@pytest.mark.parametrize("size", [20, 128, 1000])
def test_a_group_s_bits_depend_on_nothing_around_it(normal, size):
    x, gate = normal(9, 3 * size), normal(9, 3 * size)
    own = (slice(4, 5), slice(size, 2 * size))
    alone = gated_norm(x[own].clone(), gate[own].clone(), eps=1e-6)
    poisoned = torch.full_like(x, math.nan)
    poisoned[own] = x[own]
    for layout in (poisoned, poisoned.T.contiguous().T):
        assert torch.equal(gated_norm(layout, gate, eps=1e-6, group_size=size)[own], alone)


def test_no_rows(normal):
    assert gated_norm(normal(0, 2, 8), normal(0, 2, 8), normal(8), eps=1e-6).shape == (0, 2, 8)


def test_offsets_above_2_to_the_31(device, normal):
    rows, pitch = 41, 2**26
    memory = torch.empty(rows, pitch, dtype=torch.bfloat16, device=device)
    x, gate, out = memory[:, :384].split(128, -1)
    gated_norm(x.copy_(normal(rows, 128)), gate.copy_(normal(rows, 128)), eps=1e-6, out=out)
    assert torch.equal(out, gated_norm(x.contiguous(), gate.contiguous(), eps=1e-6))


def test_a_graph_at_a_model_s_size(cuda, normal):
    x, gate, weight = normal(2100, 32, 128), normal(2100, 96, 128)[:, 64:], normal(128)
    gated_norm(x, gate, weight, eps=1e-6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gated_norm(x, gate, weight, eps=1e-6)
    x.normal_()
    graph.replay()
    exact = reference.linear.gated_norm(x.double(), gate, weight, eps=1e-6)
    torch.testing.assert_close(found.double(), exact, rtol=2**-8 + 1e-5, atol=1e-6)
