import pytest
import torch

import attngen
from attngen import _operation, reference
from attngen._verification.move_kv import CompactCase, MoveCase
from attngen._verification.twins import Arena, expect_same_bytes

INT32_MAX = 2**31 - 1


def expect_ignored_or_refused(operation, arguments, arena, name, monkeypatch):
    (memory,) = arena.memory.values()
    before = memory.clone()
    monkeypatch.setattr(_operation, "CHECK_VALUES", False)
    operation(**arguments)
    assert torch.equal(memory, before)
    monkeypatch.setattr(_operation, "CHECK_VALUES", True)
    with pytest.raises(ValueError, match=name):
        operation(**arguments)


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("page_table", -1),
        ("page_table", 7),
        ("prefix_lens", -3),
        ("prefix_lens", INT32_MAX),
        ("accepted", 32),
        ("accepted", INT32_MAX),
        ("accepted", -2),
    ],
)
def test_values_out_of_range_move_nothing_and_attngen_check_names_them(cuda, monkeypatch, name, value):
    arena = Arena(cuda)
    arguments = MoveCase().arguments(arena)
    assert arguments["caches"][0].shape[:2] == (7, 16)
    arguments[name].fill_(value)
    expect_ignored_or_refused(attngen.move_kv, arguments, arena, name, monkeypatch)


def test_each_head_is_compacted_to_its_own_tokens(device):
    cache = torch.arange(8, device=device).half().view(2, 4, 1, 1).repeat(1, 1, 2, 8)
    indices = [[0, 1]], [[[0, 2, 3, 7], [5, 6, -1, -1]]]
    attngen.compact_kv(cache, *(torch.tensor(x, dtype=torch.int32, device=device) for x in indices))
    assert cache[..., 7].flatten(0, 1).T.tolist() == [[0, 2, 3, 7, 4, 5, 6, 7], [5, 6, 2, 3, 4, 5, 6, 7]]


def test_a_whole_long_context_is_compacted(device):
    CompactCase(rows=((torch.bfloat16, 32),), tokens=70_000, layers=1, batch=1).check(device)


@pytest.mark.parametrize("value", [-2, 48, INT32_MAX])
def test_chosen_tokens_out_of_range_move_nothing_and_attngen_check_names_them(cuda, monkeypatch, value):
    arena = Arena(cuda)
    arguments = CompactCase().arguments(arena)
    arguments["chosen"].fill_(-1)[..., 0] = value
    expect_ignored_or_refused(attngen.compact_kv, arguments, arena, "chosen", monkeypatch)
