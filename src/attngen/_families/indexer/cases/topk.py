"""Checks a top-k kernel against a stable sort. The results must be identical."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.memory import Guarded
from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.indexer.cases.key_blocks import key_block_cases
from attngen._families.indexer.reference import topk as reference
from attngen._families.indexer.topk import topk

_CASES = 90


def _special_values(normal: Tensor) -> Tensor:
    limits = torch.finfo(normal.dtype)
    values = [math.nan, -math.nan, math.inf, 0.0, -0.0, limits.min, limits.max, limits.tiny / 4, -math.inf]
    return normal.new_tensor(values)[torch.randint_like(normal, len(values), dtype=torch.int64)]


def _any_bits(normal: Tensor) -> Tensor:
    return torch.randint_like(normal.view(torch.uint8), 256).view(normal.dtype)


DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "negative": lambda x: -x.abs(),
    "equal": lambda x: torch.full_like(x, -3.0),
    "few_values": torch.round,
    "last_bits": lambda x: 1 + (20 * x).round() * torch.finfo(x.dtype).eps,
    "signed_zeros": lambda x: 0 * x,
    "ascending": lambda x: x.sort().values,
    "mostly_masked": lambda x: x.masked_fill(x < 2, -math.inf),
    "special_values": _special_values,
    "any_bits": _any_bits,
}

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float32, torch.float32, torch.bfloat16, torch.float16),
    # Blocks of several sizes, clusters whose blocks are partly or wholly full, and one block with many tiles.
    "shape": (
        (3, 1),
        (5, 33),
        (6, 5000),
        (2, 25000),
        (70, 32768),
        (36, 32769),
        (4, 100001),
        (2, 262144),
        (2, 300007),
    ),
    "k": (1, 7, 2048, 2048, 4999, 40000),
    "distribution": tuple(DISTRIBUTIONS),
    "ranges": ("none", "ends", "starts", "both", "compressed", "listed"),
    "names": ("keys", "relative", "slots", "slots_by_sequence"),
    "page_size": (1, 48, 64),
}


@dataclass(frozen=True)
class TopkCase:
    dtype: torch.dtype = torch.float32
    shape: tuple[int, int] = (6, 5000)
    k: int = 2048
    distribution: str = "normal"
    ranges: str = "none"
    names: str = "keys"
    page_size: int = 64

    def arguments(self, device: torch.device | str) -> dict[str, Any]:
        """The rows are unaligned, with +inf between them."""
        rows, columns = self.shape
        scores = torch.full((rows, columns + 3), math.inf, dtype=self.dtype, device=device)[:, 1:-2]
        scores.copy_(DISTRIBUTIONS[self.distribution](torch.randn(self.shape, device=device).to(self.dtype)))

        def integers(end: int, *shape: int) -> Tensor:
            return torch.randint(end, shape, dtype=torch.int32, device=device)

        arguments = {"scores": scores, "k": self.k, "compressed": self.ranges == "compressed"}
        if self.ranges not in ("none", "ends", "listed"):
            arguments["starts"] = integers(columns // 3 + 2, rows)
        if self.ranges not in ("none", "starts"):
            arguments["ends"] = integers(columns * 3 // 2 + 1, rows)
        if self.names.startswith("slots"):
            batch = 3 if self.names == "slots_by_sequence" else rows // 2 if rows % 2 == 0 else rows
            table = integers(1 << 24, 2 * batch, math.ceil(columns / self.page_size))[::2]
            arguments |= {"page_table": table, "page_size": self.page_size}
        if self.names == "slots_by_sequence":
            arguments["sequences"] = integers(3, rows)
        if self.ranges == "listed":
            size = math.gcd(columns, 24)
            return arguments | {
                "blocks": (integers(columns // size + 1, rows, columns // size + 1) - 1)[:, 1:],
                "block_size": size,
            }
        return arguments | {"relative": self.names == "relative", "nan_is_highest": self.names == "relative"}

    def check(self, device: torch.device | str) -> None:
        torch.manual_seed(0)
        arguments, rows = self.arguments(device), self.shape[0]
        out = Guarded((rows, self.k), torch.int32, torch.device(device), gaps=True)
        counts = Guarded((rows,), torch.int32, torch.device(device))
        out.tensor.fill_(-2)  # the marker would pass for padding
        topk(**arguments, out=out.tensor, counts_out=counts.tensor)
        expected_counts = torch.empty_like(counts.tensor)
        expected = reference.topk(**arguments, counts_out=expected_counts)
        if len(wrong := (out.tensor != expected).nonzero()):
            row, place = wrong[0].tolist()
            found, wanted = (x[row, place : place + 4].tolist() for x in (out.tensor, expected))
            raise Mismatch(f"{self}\n  {len(wrong)} differ. From [{row}, {place}] on: {found}, not {wanted}")
        if not torch.equal(counts.tensor, expected_counts):
            raise Mismatch(f"{self}\n  counts_out is wrong: {counts.tensor.tolist()}")
        if not (out.guards_hold() and counts.guards_hold()):
            raise Mismatch(f"{self}\n  wrote outside its results")


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, topk, TopkCase().arguments("cpu"))
    for mixture in mixtures(CHOICES, _CASES):
        TopkCase(**mixture).check(device)
    for case in key_block_cases():
        case.check(device)
