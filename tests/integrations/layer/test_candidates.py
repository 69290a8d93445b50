"""DeepSeek-V4.1's candidates, as the engines' layers use them, against a mask over all logits."""

import pytest
import torch

from attngen import indexer
from attngen.integrations._serving import candidates
from attngen.integrations._serving.candidates import Candidates

KEYS, EACH, BLOCKS, SIZE, PICKS, PAGE = 200, 2, 3, 8, 5, 16
LENGTHS = [[199, 200], [30, 31], [0, 0], [2, 3]]


@pytest.fixture
def device():
    """gpu/test_sparse_layers.py runs the test on a GPU."""
    return torch.device("cpu")


@pytest.mark.parametrize("budget", [candidates.DEFAULT_BUDGET, 5000], ids=["whole", "in parts"])
@pytest.mark.parametrize("is_paged", [False, True])
def test_later_indexers_choose_among_the_nominated_blocks(device, is_paged, budget, monkeypatch):
    monkeypatch.setattr(candidates, "DEFAULT_BUDGET", budget)
    torch.manual_seed(0)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    ends, rows, keys = lengths.flatten(), lengths.numel(), torch.randn(KEYS, 128, device=device)
    table = torch.randperm(13, dtype=torch.int32, device=device).repeat(len(lengths), 1)
    cache, packed = indexer.new_cache(13, PAGE, 128, device=device), indexer.quantize(keys)
    indexer.append(keys[None], cache, table[:1], ends[1:2])
    blocks, columns = ends.new_empty(rows, BLOCKS), torch.arange(KEYS, device=device)
    allowed = columns < ends[:, None]

    for nominates in (True, False):
        q, weights = (
            indexer.quantize(torch.randn(rows, 8, 128, device=device))[0],
            torch.randn(rows, 8).to(device),
        )
        chooser, out = Candidates(blocks, SIZE, nominates), ends.new_empty(rows, PICKS)
        if is_paged:
            chooser.paged_select(
                q.view(-1, EACH, 8, 128), cache, weights, table, lengths, k=PICKS, slots=True, out=out
            )
        else:
            paging = {"page_table": table, "page_size": PAGE, "sequences": 0 * ends}
            chooser.select(q, packed, weights, 0 * ends, ends, k=PICKS, max_keys=KEYS, out=out, **paging)
        scores = indexer.logits(q, packed, weights, 0 * ends, ends).masked_fill(~allowed, -torch.inf)
        assert out.equal(indexer.topk(scores, PICKS, page_table=table, page_size=PAGE))
        if nominates:
            maxima = scores.view(rows, -1, SIZE).amax(-1)
            maxima = maxima.masked_fill(columns[: KEYS // SIZE] == (ends[:, None] - 1) // SIZE, torch.inf)
            assert blocks.equal(indexer.topk(maxima, BLOCKS))
            allowed &= (columns[:, None] // SIZE == blocks[:, None]).any(-1)
