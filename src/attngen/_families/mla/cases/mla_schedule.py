"""Checks the kernel that schedules MLA decode. It must give exactly the reference's numbers."""

from functools import partial
from typing import Any

import torch

from attngen import mla
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes
from attngen._core.verifying.verdicts import Kernel
from attngen.reference import mla as reference

_BATCHES = (1, 2, 31, 33, 128, 1025, 5000)


def _arguments(batch: int, arena: Arena) -> dict[str, Any]:
    bits = torch.randint(18, (batch,), generator=arena.generator)
    kv_lens = torch.randint(1 << 17, (batch,), generator=arena.generator) >> bits
    return {"kv_lens": arena.indices(kv_lens), "out": arena.noise("out", (batch + 1,), torch.int32)}


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, mla.schedule, _arguments(1, Arena("cpu")))
    for batch in _BATCHES:
        arguments = partial(_arguments, batch)
        expect_same_bytes(f"a batch of {batch}", arguments, mla.schedule, reference.schedule, device)
