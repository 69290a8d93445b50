import pytest
import torch
from tests.support.bad_values import same_bits
from tests.support.latent_batches import ints

import attngen


def empty_pools(ratio, overlap, device):
    return {
        "cache": torch.zeros(1, 80, 1, 584, dtype=torch.uint8, device=device),
        "page_table": ints([[0]]).to(device),
        "state": torch.zeros(1, ratio << overlap, 1, 1024 << overlap, device=device),
        "state_page_table": ints([[0]]).to(device),
    }


@pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
def test_a_row_has_the_same_bits_wherever_its_prompt_is_cut(device, ratio, overlap):
    values, gates = torch.randn(2, 1, 260, 512 << overlap, device=device).bfloat16()
    options = {
        "ratio": ratio,
        "overlap": overlap,
        "gate_bias": torch.randn(ratio, 512 << overlap, device=device),
    }
    caches = []
    for ends in ([260], [1, 6, 127, 129, 255, 256, 260]):
        pools = empty_pools(ratio, overlap, device)
        for begin, end in zip([0, *ends], ends, strict=False):
            new = values[:, begin:end], gates[:, begin:end]
            attngen.compress_kv(*new, kv_lens=ints([end]).to(device), **pools, **options)
        caches.append(pools["cache"])
    assert same_bits(*caches) and caches[0].any()


def test_a_long_prompt_has_the_bits_of_its_chunks(cuda):
    """It fills the card, and so takes smaller blocks."""
    values, gates = torch.randn(2, 1, 6000, 1024, device=cuda).bfloat16()
    options = {"ratio": 4, "overlap": True, "gate_bias": torch.randn(4, 1024, device=cuda)}
    caches = []
    for ends in ([6000], [*range(301, 6000, 301), 6000]):
        pools = empty_pools(4, True, cuda) | {
            "cache": torch.zeros(1, 1500, 1, 584, dtype=torch.uint8, device=cuda)
        }
        pools["state_page_table"] = ints([[0] * 5]).to(cuda)  # SGLang repeats a ring's page
        for begin, end in zip([0, *ends], ends, strict=False):
            new = values[:, begin:end], gates[:, begin:end]
            attngen.compress_kv(*new, kv_lens=ints([end]).to(cuda), **pools, **options)
        caches.append(pools["cache"])
    assert same_bits(*caches) and caches[0].any()


def test_a_graph_follows_the_lengths(cuda):
    values, gates = torch.randn(2, 1, 9, 1024, device=cuda).bfloat16()
    whole, stepped = (empty_pools(4, True, cuda) | {"ratio": 4, "overlap": True} for _ in range(2))
    attngen.compress_kv(values, gates, kv_lens=ints([9]).to(cuda), **whole)
    value, gate, kv_lens = values[:, :1].clone(), gates[:, :1].clone(), ints([0]).to(cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        attngen.compress_kv(value, gate, kv_lens=kv_lens, **stepped)
    for token in range(9):
        value.copy_(values[:, token]), gate.copy_(gates[:, token]), kv_lens.add_(1)
        graph.replay()
    assert same_bits(stepped["cache"], whole["cache"])
