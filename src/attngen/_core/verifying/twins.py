"""Runs an operation beside its reference, and compares their results or all the memory of both."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.planning import explain
from attngen._core.verifying.verdicts import Kernel, Mismatch

_GUARD_BYTES = 256


class Arena:
    """Makes a call's tensors from one seed, the same on every device, and keeps the bytes around them."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(0)
        self.memory: dict[str, Tensor] = {}

    def noise(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize + 2 * _GUARD_BYTES
        words = torch.empty(-(-size // 8), dtype=torch.int64).random_(
            -(2**63), None, generator=self.generator
        )
        self.memory[name] = words.view(torch.uint8)[:size].to(self.device, non_blocking=True)
        return self.memory[name][_GUARD_BYTES:-_GUARD_BYTES].view(dtype).view(shape)

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Rows of very different sizes, so that narrow formats both saturate and underflow."""
        sizes = torch.randint(-12, 10, (*shape[:-1], 1), generator=self.generator).exp2()
        tensor = self.noise(name, shape, dtype)
        return tensor.copy_(torch.randn(shape, generator=self.generator) * sizes, non_blocking=True)

    def indices(self, values: Tensor | Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def page_table(self, batch: int, width: int, pages: int) -> Tensor:
        """Distinct pages in any order, in every second row of a table."""
        order = torch.randperm(pages, generator=self.generator)[: batch * width].view(batch, width)
        return self.indices(order.repeat_interleave(2, 0))[::2]


def expect_same_bytes(
    case: object,
    arguments: Callable[[Arena], dict[str, Any]],
    operation: Callable[..., object],
    reference: Callable[..., object],
    device: torch.device | str,
) -> None:
    found, expected = Arena(device), Arena("cpu")
    operation(**arguments(found))
    reference(**arguments(expected))
    for name, memory in found.memory.items():
        got, wanted = memory.cpu(), expected.memory[name]
        if not torch.equal(got, wanted):
            wrong = (got != wanted).nonzero().flatten()
            first = wrong[:8]
            raise Mismatch(
                f"{case}\n  {name}: {len(wrong)} of {len(got)} bytes differ. Those at "
                f"{(first - _GUARD_BYTES).tolist()} are {got[first].tolist()}, not {wanted[first].tolist()}"
            )


def expect_close(case: object, name: str, found: Tensor, expected: Tensor, **tolerances: Any) -> None:
    """`expected` is on the CPU, and `tolerances` are options of `torch.testing.assert_close`."""
    try:
        torch.testing.assert_close(found.cpu(), expected, **tolerances)
    except AssertionError as error:
        raise Mismatch(f"{case}\n  {name}: {error}") from None


def expect_kernel(kernel: Kernel, operation: Callable[..., object], arguments: dict[str, Any]) -> None:
    chosen = explain(operation, sm=kernel["sm"], **arguments)
    if chosen != [kernel["name"]]:
        raise Mismatch(f"a call for {kernel['name']} is given to {chosen}")


def mixtures(choices: Mapping[str, Sequence[Any]], count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Seeded combinations, in which each value of each choice comes about equally often."""
    shuffler = random.Random(seed)
    columns = {
        name: shuffler.sample([values[i % len(values)] for i in range(count)], count)
        for name, values in choices.items()
    }
    for index in range(count):
        yield {name: column[index] for name, column in columns.items()}
