import pytest
import torch

import attngen
from attngen import reference
from attngen._core.verifying.twins import expect_same_bytes
from attngen._families.cache.cases.move_kv import CompactCase, MoveCase


def test_sources_are_read_before_anything_is_written(device):
    cache = torch.arange(8, device=device).half().view(2, 4, 1, 1).repeat(1, 1, 2, 8)
    indices = [[0, 1]], [2], [[1, 0, 4, 2, -1]]
    attngen.move_kv(cache, *(torch.tensor(x, dtype=torch.int32, device=device) for x in indices))
    assert cache[:, :, 1, 7].flatten().tolist() == [0, 1, 3, 2, 6, 4, 6, 7]


def test_more_caches_and_shapes_than_one_launch_takes(device):
    MoveCase(rows=((torch.int8, 16),), storage="stacked", layers=230, heads=1).check(device)
    MoveCase(rows=tuple((torch.int8, width) for width in range(1, 15)), layers=1).check(device)
    CompactCase(rows=((torch.int8, 16),), storage="stacked", layers=230, batch=1).check(device)


def test_more_sequences_than_a_grid_axis_holds(device):
    batch = 66_000
    cache = torch.arange(2, dtype=torch.int8, device=device).view(1, 2, 1, 1).repeat(batch, 1, 1, 16)
    table = torch.arange(batch, dtype=torch.int32, device=device)[:, None]
    attngen.move_kv(cache, table, torch.zeros_like(table[:, 0]), torch.ones_like(table))
    assert (cache == 1).all()


@pytest.mark.parametrize(
    "kept", [(slice(0, 0),), (slice(None), slice(0, 0))], ids=["no sequences", "no drafts"]
)
def test_nothing_to_move(device, kept):
    def arguments(arena):
        given = MoveCase().arguments(arena)
        by_sequence = {name: given[name][kept[0]] for name in ("page_table", "prefix_lens")}
        return given | by_sequence | {"accepted": given["accepted"][kept]}

    expect_same_bytes(kept, arguments, attngen.move_kv, reference.move_kv, device)


def test_each_head_is_compacted_to_its_own_tokens(device):
    cache = torch.arange(8, device=device).half().view(2, 4, 1, 1).repeat(1, 1, 2, 8)
    indices = [[0, 1]], [[[0, 2, 3, 7], [5, 6, -1, -1]]]
    attngen.compact_kv(cache, *(torch.tensor(x, dtype=torch.int32, device=device) for x in indices))
    assert cache[..., 7].flatten(0, 1).T.tolist() == [[0, 2, 3, 7, 4, 5, 6, 7], [5, 6, 2, 3, 4, 5, 6, 7]]


def test_a_whole_long_context_is_compacted(device):
    CompactCase(rows=((torch.bfloat16, 32),), tokens=70_000, layers=1, batch=1).check(device)


def test_caches_that_overlap_in_part_are_refused(device):
    pool = torch.zeros(5, 4, 16, 2, 8, dtype=torch.float16, device=device)
    table, chosen = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((1, 1), (1, 1, 1)))
    interleaved = list(pool.unbind(1))
    attngen.compact_kv(interleaved * 2, table, chosen)
    for caches in ([pool[:4, 0], pool[1:, 0]], [*interleaved, pool[:, 3, ..., :4]], [pool, pool[2]]):
        with pytest.raises(ValueError, match="must not overlap"):
            attngen.compact_kv(caches, table, chosen)
        with pytest.raises(ValueError, match="must not overlap"):
            attngen.move_kv(caches, table, table[0], table)
