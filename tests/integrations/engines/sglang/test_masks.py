"""The forms of SGLang's masks that no run on the CPU reaches. These need no engine."""

from types import SimpleNamespace

import torch

from attngen.integrations.sglang import masks
from attngen.integrations.sglang.memory import Buffers

CPU = torch.device("cpu")


def random_trees(batch, drafts):
    return torch.rand(batch, drafts, drafts, generator=torch.Generator().manual_seed(0)) < 0.5


def test_trees_are_cut_out_of_a_full_mask_whatever_pads_the_batch():
    trees, prefix_lens = random_trees(3, 5), [7, 0, 20]
    rows = [torch.cat([torch.ones(5, n).bool(), tree], 1) for n, tree in zip(prefix_lens, trees, strict=True)]
    flat = torch.cat([block.flatten() for block in rows])
    found = torch.empty(5, 5, 5, dtype=torch.bool)
    masks.copy_trees(flat, torch.tensor([*prefix_lens, 1, 1]), found, Buffers(CPU))
    assert found[:3].equal(trees)


def test_a_tree_of_more_than_32_drafts_takes_two_words():
    trees = random_trees(2, 40)
    words, drafts = masks.tree_bits(trees, Buffers(CPU)), torch.arange(40)
    assert words.shape == (80, 2) and words.dtype == torch.int32
    assert (words[:, drafts // 32] >> drafts % 32 & 1).bool().equal(trees.flatten(0, 1))


def item(is_image, *offsets):
    return SimpleNamespace(is_image=lambda: is_image, offsets=offsets)


def test_only_the_part_of_an_image_that_a_chunk_holds_gets_a_range():
    items = [item(True, (0, 3), (8, 11), (14, 30)), item(False, (12, 13))]
    ranges = masks.image_ranges([None, SimpleNamespace(mm_items=items)], [0, 10], [1, 6])
    assert ranges.tolist() == [[0, 0], [10, 12], [10, 12], [0, 0], [0, 0], [14, 16], [14, 16]]
    assert masks.image_ranges([SimpleNamespace(mm_items=items)], [31], [4]) is None
