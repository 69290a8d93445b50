"""Moves the states of accepted drafts from the scratch memory into the pool."""

import torch
from torch import Tensor

import attngen
from attngen.integrations.sglang.linear.steps import States
from attngen.integrations.sglang.memory import Buffers


def commit(kinds: list[States], slots: list[Tensor], drafts: list[Tensor], buffers: Buffers) -> None:
    """Slot `slots[n][b]` gets request b's state after its draft `drafts[n][b]`, unless that is negative.

    Each of `kinds` has all layers along its first axis, and takes one launch.
    """
    pool, scratch = kinds[0]
    assert scratch is not None
    (layers, rows, most_drafts), requests = scratch.shape[:3], len(drafts[0])

    def take(name: str, *shape: int) -> Tensor:
        return buffers.take(("commit", name), *shape, len(slots), requests, dtype=torch.int64)

    def numbers(name: str, count: int, step: int) -> Tensor:
        return torch.arange(0, count * step, step, out=buffers.take(name, count, dtype=torch.int64))

    # In units of one state: where each copy starts, where it goes, and whether there is any.
    in_layer, copies, in_elements = (
        take("in layer", 3),
        take("copies", 3, layers),
        take("elements", 3, layers),
    )
    sources, targets, counts = in_layer
    for row, (draft, slot) in enumerate(zip(drafts, slots, strict=True)):
        sources[row], targets[row] = draft, slot[:requests]
    torch.add(sources, 1, out=counts).mul_(targets).clamp_(0, 1)  # none for draft -1, or the padding's slot 0
    sources += numbers("rows", requests, most_drafts)
    copies.copy_(in_layer[:, None])
    copies[0] += numbers("layers", layers, rows * most_drafts)[:, None, None]
    copies[1] += numbers("layers", layers, pool.shape[1])[:, None, None]
    for pool, scratch in kinds:
        assert scratch is not None
        torch.mul(copies, pool.stride(1), out=in_elements)
        attngen.buffers.copy_batch(scratch, pool, *in_elements.flatten(1))
