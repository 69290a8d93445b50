"""BeamSearch, against Transformers and against searches worked out by hand."""

import math

import pytest
import torch
from pytest import approx
from tests.families.generation.beams.trigrams import (
    END,
    LIKE_TRANSFORMERS,
    Trigrams,
    assert_like_transformers,
    search,
)

import attngen


def log_of(device, *rows):
    return torch.tensor([rows], device=device).log()


@pytest.mark.parametrize(
    "options", LIKE_TRANSFORMERS, ids=lambda options: ",".join(map(str, options.values()))
)
def test_like_transformers(device, options):
    assert_like_transformers(device, **options)


def test_one_beam_is_greedy_until_it_ends(device):
    model, prompt = Trigrams(40).to(device), [5, 9]
    greedy = model.generate(
        torch.tensor([prompt], device=device), max_new_tokens=20, eos_token_id=END, use_cache=False
    )
    (found,) = search(model, [prompt], 1, max_new_tokens=20, early_stopping=True).result(0)
    assert prompt + found.tokens == greedy[0].tolist()


def test_the_stopping_modes_differ(device):
    model = Trigrams(40).to(device)
    steps = [
        search(model, [[5, 9], [7, 4]], 4, early_stopping=mode, length_penalty=0.5).lengths[:, 0].sum()
        for mode in (True, False, "never")
    ]
    assert steps[0] < steps[1] < steps[2]


def test_two_steps_by_hand(device):
    searcher = attngen.BeamSearch(1, 2, 4, 4, device=device, pad_token=9)
    searcher.add(0, [3], end_tokens=END)
    parents = torch.empty(1, 2, dtype=torch.int32, device=device)
    assert searcher.step(log_of(device, [0.5, 0.1, 0.25, 0.15], [math.nan] * 4)).tolist() == [[0, 3]]
    logits = log_of(device, [0.1, 0.1, 0.6, 0.2], [0, 0.9, 0.1, 0])
    assert searcher.step(logits, parents=parents).tolist() == [[1, 3]]
    assert parents.tolist() == [[1, 0]]
    assert searcher.tokens.tolist() == [[[3, 3, 1, 9], [3, 0, 3, 9]]]
    assert searcher.cache_indirection.tolist() == [[[0, 1, 0, 0], [0, 0, 1, 0]]]

    beams = searcher.gather()
    assert beams.tokens.tolist() == [[[3, 0, 2, 9], [3, 3, 1, 9]]]
    assert beams.lengths.tolist() == [[3, 3]]
    assert beams.cum_log_probs.exp()[0].tolist() == approx([0.3, 0.135])
    assert beams.scores.exp()[0].tolist() == approx([0.3**0.5, 0.135**0.5])
    assert beams.log_probs.exp()[0, 0].tolist() == approx([0.5, 0.6, 1, 1])
    assert [each.finish_reason for each in searcher.result(0)] == ["end_token", None]


@pytest.mark.parametrize(("rate", "tokens", "sums"), [(0, [0, 1], [0.33, 0.27]), (0.5, [3, 0], [0.24, 0.33])])
def test_diversity_changes_the_ranking_but_not_the_sums(device, rate, tokens, sums):
    searcher = attngen.BeamSearch(1, 2, 4, 8, device=device)
    searcher.add(0, [3], diversity_rate=rate)
    searcher.step(log_of(device, [0.6, 0.4, 0, 0], [1, 0, 0, 0]))
    assert searcher.step(log_of(device, [0.55, 0.45, 0, 0], [0, 0, 0.4, 0.6]))[0].tolist() == tokens
    assert searcher.gather().cum_log_probs.exp()[0].tolist() == approx(sorted(sums, reverse=True))


def test_ties_go_to_the_lower_beam_and_token(device):
    searcher = attngen.BeamSearch(1, 3, 20000, 8, device=device)
    searcher.add(0, [3])
    for _ in range(2):
        searcher.step(torch.zeros(3, 20000, dtype=torch.bfloat16, device=device))
    assert [each.tokens for each in searcher.result(0)] == [[0, 0], [0, 1], [0, 2]]


def test_fewer_sequences_than_beams(device):
    searcher = attngen.BeamSearch(1, 8, 2, 3, device=device)
    searcher.add(0, [0], stop_words=[[0, 1]])
    for _ in range(2):
        searcher.step(torch.tensor([[1.0, 0.0]], device=device).repeat(8, 1))
    assert searcher.all_finished()
    found = [(each.tokens, each.finish_reason) for each in searcher.result(0)]
    assert found == [([0, 0], "length"), ([0, 1], "stop_word"), ([1], "stop_word")]
    assert searcher.gather().lengths.tolist() == [[3, 3, 2, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_bad_logits_end_only_their_request(device, poison):
    searcher = attngen.BeamSearch(2, 2, 9000, 8, device=device)
    for slot in range(2):
        searcher.add(slot, [3])
    logits = torch.randn(1, 2, 9000, device=device).repeat(2, 1, 1)
    first = searcher.step(logits)
    logits[0, 1, 8999] = poison
    searcher.step(logits)
    assert [(each.tokens, each.finish_reason) for each in searcher.result(0)] == [
        ([token], "invalid_logits") for token in first[0].tolist()
    ]
    assert [(len(each.tokens), each.finish_reason) for each in searcher.result(1)] == [(2, None)] * 2


def test_requests_join_and_leave_in_any_row(device):
    model = Trigrams(40).to(device)
    options = {"end_tokens": END, "max_new_tokens": 9, "frequency_penalty": 0.4, "temperature": 0.8}
    searcher = attngen.BeamSearch(3, 4, 40, 32, device=device, pad_token=39)
    slots = torch.tensor([2, -1, 0], dtype=torch.int32, device=device)

    def step():
        tokens = searcher.step(model.logits(searcher.tokens, searcher.lengths)[slots], slots)
        assert tokens[1].tolist() == [39] * 4

    searcher.add(0, [8, 8, 8], end_tokens=END, early_stopping="never")
    searcher.add(2, [5, 9], **options)
    for _ in range(3):
        step()
    searcher.remove(0)
    step()
    assert not searcher.gather().lengths[:2].any()
    searcher.add(0, [7, 4], **options)
    while not searcher.all_finished():
        step()
    for slot, prompt in ((2, [5, 9]), (0, [7, 4])):
        assert searcher.result(slot) == search(model, [prompt], 4, **options).result(0)


@pytest.mark.parametrize("bounds", [{}, {"kept_tokens": 2, "ring_size": 12}], ids=["whole", "ring"])
def test_attention_reads_each_beams_own_keys(device, bounds):
    requests, beams, length, prompt = 2, 4, 32, 5
    model, rows = Trigrams(40).to(device), requests * beams
    searcher = attngen.BeamSearch(requests, beams, 40, length, device=device, **bounds)
    q, keys, values = torch.randn(
        3, 40, length, 2, 128, dtype=torch.bfloat16, device=device
    )  # by token and place
    caches = torch.full((2, 2 * rows, 16, 2, 128), math.nan, dtype=torch.bfloat16, device=device)
    page_table = torch.randperm(2 * rows, device=device).int().view(rows, 2)
    tokens, lengths = searcher.tokens.flatten(0, 1), searcher.lengths.flatten()
    window = {"window": (7, None), "kept_tokens": 2} if bounds else {}

    def rows_of(table, begin, end):
        return table[tokens[:, begin:end].long(), torch.arange(begin, end, device=device)]

    for slot in range(requests):
        searcher.add(slot, torch.randint(40, (prompt,)))
    first_beams = [rows_of(table, 0, prompt)[::beams] for table in (keys, values)]
    attngen.append_kv(*first_beams, *caches, page_table[::beams], lengths[::beams].contiguous(), **bounds)
    parents, crossings = torch.empty_like(searcher.lengths), 0
    for end in range(prompt + 1, 24):
        searcher.step(model.logits(searcher.tokens, searcher.lengths), parents=parents)
        crossings += int((parents.cpu() != torch.arange(beams)).any())
        new_q, new_k, new_v = (rows_of(table, end - 1, end) for table in (q, keys, values))
        attngen.append_kv(new_k, new_v, *caches, page_table, lengths, **bounds)
        indirection = {"cache_indirection": searcher.cache_indirection}
        out = attngen.paged_attention(
            new_q, *caches, page_table, lengths, causal=True, **bounds | window | indirection
        )
        seen = [j for j in range(end) if not bounds or j < 2 or j >= end - 8]
        own_k, own_v = (rows_of(table, 0, end)[:, seen].double() for table in (keys, values))
        torch.testing.assert_close(
            out.double(), attngen.reference.attention(new_q.double(), own_k, own_v), atol=0.02, rtol=0.01
        )
    assert crossings > 10  # or reading a beam's own row would pass too
