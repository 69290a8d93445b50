import math

import pytest
import torch

import attngen
from attngen import reference

FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 50, "top_p": 0.9},
    {"top_p": 0.6, "temperature": 1.5},
    {"min_p": 0.05},
    {"top_k": 1100, "top_p": 0.95, "temperature": 3.0},
    {"top_k": 300, "top_p": 0.9, "min_p": 0.02},
]
each_filter = pytest.mark.parametrize("options", FILTERS, ids=str)


def draws(row, count, **options):
    """With one seed and rising offsets, as a request draws them."""
    offsets = torch.arange(count, device=row.device)
    return attngen.sample(row.expand(count, -1), **{"seed": 7, "offset": offsets} | options)


def chi_square_p_value(tokens, probabilities):
    counts = tokens.cpu().bincount(minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0
    expected, order = (probabilities * len(tokens)).sort(descending=True)
    groups = ((expected.cumsum(0) - expected) // 40).long()  # pools rare tokens
    groups = groups.clamp(max=len(tokens) // 40 - 1)
    counts, expected = groups.bincount(counts[order]), groups.bincount(expected)
    terms = ((counts - expected) ** 2 / expected)[expected > 0]
    return torch.special.gammaincc(terms.new_tensor((len(terms) - 1) / 2), terms.sum() / 2).item()


@each_filter
@pytest.mark.parametrize("varied", ["offset", "seed"])
def test_frequencies_pass_a_chi_square_test(device, options, varied):
    row, count = 2 * torch.randn(1500), 400_000 if device.type == "cuda" else 1000
    streams = {"seed": torch.arange(count, device=device), "offset": 0} if varied == "seed" else {}
    tokens = draws(row.to(device), count, **options, **streams)
    assert chi_square_p_value(tokens, reference.sampling_probabilities(row[None], **options)[0]) > 1e-3


@pytest.mark.parametrize("options", FILTERS[:4], ids=str)
def test_frequencies_over_a_large_vocabulary(cuda, options):
    row = (3 * torch.randn(128256)).bfloat16()
    tokens = draws(row.to(cuda), 50_000, **options)
    assert chi_square_p_value(tokens, reference.sampling_probabilities(row[None], **options)[0]) > 1e-3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 2}, [2, 1, 0, 0]),
        ({"top_k": 1}, [1, 0, 0, 0]),
        ({"top_k": 2**40}, [2, 1, 1, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_p": 1e-30}, [1, 0, 0, 0]),
        ({"top_p": 0.51}, [2, 1, 0, 0]),
        ({"top_p": 1}, [2, 1, 1, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.49}, [2, 1, 1, 0]),
        ({"min_p": 0.51}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [4, 1, 1, 0]),
        ({"temperature": 1e-40}, [1, 0, 0, 0]),
        ({"temperature": 3e38}, [1, 1, 1, 0]),
    ],
    ids=str,
)
def test_the_boundary_token_stays_whole_and_ties_go_to_the_lower_id(device, options, expected):
    tokens = draws(torch.tensor([0.5, 0.25, 0.25, 0], device=device).log(), 30000, **options)
    assert (tokens.bincount(minlength=4) / 30000).tolist() == pytest.approx(
        [weight / sum(expected) for weight in expected], rel=0.04, abs=0
    )


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 2.5 / 4096}, {"top_k": 2048, "top_p": 3 / 2048}])
def test_zeros_of_both_signs_tie(device, options):
    row = torch.tensor([-0.0, 0.0], device=device).repeat(2048)
    assert draws(row, 60, **options).unique().tolist() == [0, 1, 2]


@each_filter
def test_bad_rows_are_flagged_and_harm_no_other(device, options):
    logits = torch.randn(6, 50257, device=device)
    logits[0], logits[1:3], logits[3, 777] = math.nan, -math.inf, -math.nan
    logits[2, -1], logits[4, 5] = -1e30, math.inf
    tokens, log_probs = attngen.sample(logits, **options, seed=1, return_log_probs=True)
    assert tokens.tolist() == [-1, -1, 50256, -1, 5, attngen.sample(logits[5:], **options, seed=1).item()]
    assert log_probs[:5].tolist() == pytest.approx([math.nan, math.nan, 0, math.nan, 0], nan_ok=True)


@each_filter
def test_a_row_gives_the_same_bits_wherever_it_is(cuda, options):
    logits, seeds = 3 * torch.randn(200, 128256, device=cuda), torch.arange(200, device=cuda)
    unaligned = torch.empty(200, 128257, device=cuda)[:, 1:].copy_(logits)

    def bits(source, rows):
        tokens, log_probs = attngen.sample(source, **options, seed=seeds[rows], return_log_probs=True)
        return torch.stack([tokens, log_probs.view(torch.int32)], 1)

    expected = bits(logits, slice(None))
    assert torch.equal(expected[:, 0], attngen.sample(logits, **options, seed=seeds))
    assert torch.equal(expected[:, 0], reference.sample(logits, **options, seed=seeds))
    assert torch.equal(bits(unaligned, slice(None)), expected)
    for rows in [
        *(torch.randperm(200) for _ in range(10)),
        [0],
        [199],
        [7, 3, 5],
        *torch.arange(200).split(40),  # few enough that each row gets two blocks
    ]:
        assert torch.equal(bits(logits[rows], rows), expected[rows])


def test_without_a_seed_rows_are_independent_and_follow_torch(device):
    logits = torch.zeros(64, 1000, device=device)
    first, second = attngen.sample(logits), attngen.sample(logits)
    assert len(torch.cat([first, second]).unique()) > 100
    torch.manual_seed(0)
    assert torch.equal(attngen.sample(logits), first)


def test_a_graph_reads_new_options_and_makes_fresh_draws(cuda):
    logits, seeds = torch.zeros(4, 5000, device=cuda), torch.tensor([5, 6, 7, 8], device=cuda)
    offset, top_k = torch.tensor(0, device=cuda), torch.zeros(4, dtype=torch.int32, device=cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens, unseeded = (
            attngen.sample(logits, top_k=top_k, seed=seeds, offset=offset),
            attngen.sample(logits),
        )
        offset += 1
    seen = set()
    for step in range(20):
        top_k.fill_(100 * step)
        graph.replay()
        assert torch.equal(tokens, reference.sample(logits, top_k=100 * step, seed=seeds, offset=step))
        seen.update(unseeded.tolist())
    assert len(seen) > 70


@each_filter
def test_a_workspace_of_the_stated_size_may_hold_anything(cuda, options):
    logits = torch.randn(9, 33333, device=cuda)
    size = attngen.workspace_size(attngen.sample, logits, **options, seed=1)
    memory = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device=cuda)
    tokens = attngen.sample(logits, **options, seed=1, workspace=memory[:size])
    assert torch.equal(tokens, reference.sample(logits, **options, seed=1))
    assert (memory[size:] == 0xFF).all()
    with pytest.raises(ValueError, match="workspace"):
        attngen.sample(logits, **options, seed=1, workspace=memory[: size - 1])


def test_rows_that_lie_more_than_4_gib_apart(cuda):
    logits = torch.empty(2**31 + 2000, dtype=torch.float16, device=cuda).as_strided((3, 1000), (2**30 + 8, 1))
    logits.normal_()
    assert torch.equal(attngen.sample(logits, top_p=0.8, seed=1), reference.sample(logits, top_p=0.8, seed=1))


def test_no_rows(device):
    tokens, log_probs = attngen.sample(torch.zeros(0, 10, device=device), return_log_probs=True)
    assert tokens.shape == log_probs.shape == (0,)
