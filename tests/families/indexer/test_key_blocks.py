"""block_maxima and expand on the CPU path."""

import pytest
import torch
from hypothesis import given
from tests.support.latent_batches import ints
from tests.support.parity import assert_same_verdict, spoiled_calls

from attngen import indexer
from attngen._core.verifying.twins import Arena
from attngen._families.indexer.cases.key_blocks import ExpandCase, MaximaCase

INF = torch.inf


def test_a_block_scores_its_best_visible_key_unless_it_is_forced():
    keys = torch.tensor([5.0, -1, -3, -2, 7, 9, torch.nan, torch.nan])
    cache = torch.nn.functional.pad(keys.view(2, 4, 1, 1).flip(0), (0, 31))
    q = torch.tensor([1.0, -1]).view(1, 1, 2, 1).expand(1, 3, 2, 32)
    call = q, cache, ints([[1, 0]]), ints([6])
    assert indexer.block_maxima(*call, block_size=2)[0].tolist() == [
        [[5, -2, -INF, -INF], [1, 3, -INF, -INF]],
        [[5, -2, 7, -INF], [1, 3, -7, -INF]],
        [[5, -2, 9, -INF], [1, 3, -7, -INF]],
    ]
    forced = indexer.block_maxima(*call, block_size=2, max_keys=6, first_blocks=1, last_blocks=1)
    assert forced[0, :, 0].tolist() == [[INF, INF, -INF], [INF, -2, INF], [INF, -2, INF]]


def test_groups_become_their_tokens_and_the_unfinished_group_follows():
    groups, lengths = ints([[0, 2], [-1, 1]]), ints([10, 5])
    tokens = [[0, 1, 2, 6, 7, 8, 9, -1], [-1, -1, -1, -1, -1, -1, 3, 4]]
    assert indexer.expand(groups, lengths, ratio=3).tolist() == tokens
    slots = indexer.expand(groups, lengths, ratio=3, page_table=ints([[3, 0], [1, -1]]), page_size=8)
    assert slots.tolist() == [[24, 25, 26, 30, 31, 0, 1, -1], [-1, -1, -1, -1, -1, -1, 11, 12]]


CALLS = [
    (indexer.block_maxima, MaximaCase(ragged=ragged).arguments(Arena("cpu"))) for ragged in (False, True)
]
CALLS += [(indexer.expand, ExpandCase().arguments(Arena("cpu")))]


@given(spoiled_calls(CALLS))
def test_the_cpu_path_and_the_library_refuse_the_same_calls(library_dir, call):
    values = [
        "kv_lens must",
        "given by",
        "pages in use",
        "cu_seqlens_q gives",
        "sequences must",
        "to look up",
    ]
    assert_same_verdict(*call, value_errors=values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maxima_out": torch.empty(2, 3)}, "maxima_out needs a block_size"),
        ({"maxima_out": torch.empty(2, 2), "block_size": 8}, "maxima_out must have 3 blocks in a row, got 2"),
        ({"last_blocks": 1}, "last_blocks needs maxima_out"),
    ],
)
def test_logits_refuse_maxima_that_do_not_fit(options, message):
    q, keys = (indexer.quantize(torch.ones(*rows, 32)) for rows in ((2, 1), (20,)))
    starts = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        indexer.logits(q, keys, torch.ones(2, 1), starts, starts + 20, **options)


def test_nan_may_count_as_the_highest_score():
    scores = torch.tensor([[1.0, torch.nan, 3, 2]])
    assert indexer.topk(scores, 2).tolist() == [[2, 3]]
    assert indexer.topk(scores, 2, nan_is_highest=True).tolist() == [[1, 2]]
