"""Choosing among nominated blocks, as DeepSeek-V4.1 does, and heads of size 256, on the CPU path."""

import pytest
import torch
from tests.support.latent_batches import ints

from attngen import indexer
from attngen.reference.indexer import dequantize

INF, NAN = torch.inf, torch.nan


def plain_logits(q, k, weights):
    return ((dequantize(q) @ dequantize(k).T).relu() * weights[..., None]).sum(-2)


def test_a_block_scores_its_best_logit_counted_from_the_first_key():
    scores = torch.tensor([[9.0, 1, 4, NAN, 2, 7, 8]]).expand(3, -1)
    ranges = {"starts": ints([0, 1, 5]), "ends": ints([99, 6, 5])}
    assert indexer.logit_maxima(scores, block_size=2, **ranges).tolist() == [
        [9, 4, 7, 8],
        [4, 2, 7, -INF],
        [-INF] * 4,
    ]
    forced = indexer.logit_maxima(scores, block_size=2, last_blocks=1, compressed=True, **ranges)
    assert forced.tolist() == [[9, 4, 7, INF], [9, 4, INF, -INF], [-INF] * 4]


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_listed_logits_are_those_of_the_listed_keys(format):
    keys, weights = torch.randn(40, 64), torch.randn(2, 3)
    q, k = indexer.quantize(torch.randn(2, 3, 64), format=format), indexer.quantize(keys, format=format)
    plain, lists = plain_logits(q, k, weights), {"blocks": ints([[2, -1, 0], [1, 1, 9]]), "block_size": 8}
    expected = torch.full((2, 24), -INF)
    expected[0, :5], expected[0, 16:], expected[1, :16] = (
        plain[0, 19:24],
        plain[0, 3:11],
        plain[1, 11:19].repeat(2),
    )
    torch.testing.assert_close(indexer.logits(q, k, weights, ints([3, 3]), ints([24, 40]), **lists), expected)

    cache, table = indexer.new_cache(3, 16, 64, format=format), ints([[2, 0, 1]])
    indexer.append(keys[None, 3:], cache, table, ints([37]))
    paged = indexer.paged_logits((q[0][None], q[1][None]), cache, weights, table, ints([[21, 37]]), **lists)
    torch.testing.assert_close(paged, expected)


def test_a_choice_among_candidates_is_that_among_masked_logits():
    q, k = indexer.quantize(torch.randn(5, 4, 32)), indexer.quantize(torch.randn(200, 32))
    call, ends = (q, k, torch.rand(5, 4), ints([0] * 5)), ints([3, 17, 64, 150, 200])
    whole = indexer.logits(*call, ends)
    blocks = indexer.topk(indexer.logit_maxima(whole, block_size=8, ends=ends, last_blocks=1), 4)
    assert torch.equal(blocks.amax(1), (ends - 1) // 8)

    lists, pages = {"blocks": blocks, "block_size": 8}, {"page_table": ints([[7, 2]]), "page_size": 128}
    is_candidate = (torch.arange(200)[:, None] // 8 == blocks[:, None]).any(-1)
    chosen = indexer.topk(indexer.logits(*call, ends, **lists), 10, **lists, **pages)
    assert torch.equal(chosen, indexer.topk(whole.where(is_candidate, -INF), 10, **pages))


def test_heads_of_size_256_need_fp8():
    keys, weights, q = (
        torch.randn(1, 20, 256),
        torch.randn(1, 16),
        indexer.quantize(torch.randn(1, 1, 16, 256)),
    )
    cache, paging = indexer.new_cache(2, 16, 256), (ints([[1, 0]]), ints([20]))
    indexer.append(keys, cache, *paging)
    found = indexer.paged_logits(q, cache, weights, *paging, max_keys=20)
    torch.testing.assert_close(
        found, plain_logits(q, indexer.quantize(keys[0]), weights)[0], atol=1e-4, rtol=1e-5
    )
    with pytest.raises(ValueError, match="or in FP8 256"):
        indexer.quantize(keys, format="fp4")
