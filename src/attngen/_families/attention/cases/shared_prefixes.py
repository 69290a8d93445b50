"""Checks the kernel that finds shared prefixes. It must give exactly the reference's numbers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import attngen
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes
from attngen._core.verifying.verdicts import Kernel

_SHAPES = ((1, 40, 16), (2, 700, 1), (33, 90, 16), (200, 30, 48), (1024, 6, 256), (1025, 6, 256))


def branching_table(batch: int, width: int, generator: torch.Generator) -> Tensor:
    """Each request starts with some of the pages of an earlier one."""
    table = torch.arange(batch * width, dtype=torch.int32).view(batch, width)
    for request in range(1, batch):
        parent, share = (int(torch.randint(end, (), generator=generator)) for end in (request, 5))
        table[request, : width * share // 4] = table[parent, : width * share // 4]
    return table


def _arguments(batch: int, width: int, page_size: int, arena: Arena) -> dict[str, Any]:
    table = branching_table(batch, width, arena.generator)
    kv_lens = torch.randint(-page_size, 2 * width * page_size, (batch,), generator=arena.generator)
    return {
        "page_table": arena.indices(table.repeat_interleave(2, 0))[::2],
        "kv_lens": arena.indices(kv_lens),
        "page_size": page_size,
        "out": arena.noise("out", (batch, 3), torch.int32)[:, :2],
    }


def verify(kernel: Kernel, device: torch.device | str) -> None:
    find, reference = attngen.find_shared_prefixes, attngen.reference.find_shared_prefixes
    expect_kernel(kernel, find, _arguments(*_SHAPES[0], Arena("cpu")))
    for shape in _SHAPES:
        expect_same_bytes(
            f"batch, pages and page size {shape}", partial(_arguments, *shape), find, reference, device
        )
