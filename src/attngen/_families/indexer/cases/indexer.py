"""Checks a kernel of the indexer's logits against float64, and its schedule against the reference's."""

import itertools
import math
import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.page_map import as_bytes
from attngen._core.verifying.memory import MARKER, Guarded
from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.indexer.logits import Backend
from attngen._families.indexer.reference.formats import WIDE_DIM, Format, Pair, page_views
from attngen.reference import indexer as reference

# A logit's error, as a share of the sum over heads of |weight| * |q| * |k|. Hopper's FP8 product keeps 14
# bits of its sums, and every other path all 24.
_FP8_TENSOR_CORE_ERROR, _FLOAT32_ERROR = 2.0**-12, 2.0**-21
_CASES = 24

_SHARED_CHOICES: dict[str, tuple[Any, ...]] = {
    "heads": (64, 32, 64, 1, 8, 20, 33, 48),
    "dim": (128, 32, 128, 64, 96),
    "out_dtype": (torch.float32, torch.float32, torch.bfloat16),
    "weights_dtype": (torch.float32, torch.bfloat16),
    "clean": (True, False),
    "strided": (False, True),
    "scales_queries": (True, False),
    "has_negative_scales": (False, False, True),
}
PACKED_CHOICES = _SHARED_CHOICES | {
    "queries": (1, 2, 3, 7, 50, 131, 1700),
    "keys": (1, 63, 64, 300, 1111, 4500),
    "ranges": ("causal", "sequences", "random"),
    "max_keys": (None, None, 77, 1200),
    "maxima_of": (None, 8, 3, None, 200),
}
PAGED_CHOICES = _SHARED_CHOICES | {
    "batch": (1, 2, 5, 23),
    "next_n": (1, 1, 1, 2, 3, 4, 5, 6, 7, 13),
    "longest": (1, 64, 200, 1500, 5000),
    "page_size": (64, 32, 16, 48, 128, 256),
    "lengths": ("causal", "random", "runs"),
    "blocks": (None, None, 1, 3, 300),
    "is_stale": (False, False, True),
}
# These reach Hopper's kernel for small calls.
SMALL_CHOICES = PAGED_CHOICES | {
    "batch": (1, 1, 2, 23),
    "next_n": (1, 2),
    "page_size": (64, 128, 192),
    "lengths": ("causal", "random"),
    "blocks": (None, 300),
}
_WIDE_CHOICES = {"dim": (WIDE_DIM,), "heads": (16, 64, 5, 33)}
_LIST_CHOICES = {
    "lists": ((40, 8), (1, 16), (300, 8), (7, 40)),
    "max_keys": (None,),
    "maxima_of": (None,),
    "lengths": ("causal", "random"),
}


@dataclass(frozen=True)
class _Case:
    format: Format = "fp8"
    backend: Backend | None = None
    heads: int = 64
    dim: int = 128
    out_dtype: torch.dtype = torch.float32
    weights_dtype: torch.dtype = torch.float32
    clean: bool = True
    strided: bool = False
    scales_queries: bool = True
    has_negative_scales: bool = False
    lists: tuple[int, int] | None = None  # each row's number of blocks, and their size

    def listed(self, device: torch.device | str, rows: int, keys: int) -> dict[str, Any]:
        """In any order, with repeats, holes, and blocks past the end."""
        if not self.lists:
            return {}
        count, size = self.lists
        blocks = torch.randint(-1, keys // size + 2, (rows, count), dtype=torch.int32, device=device)
        blocks[1::3, 2::9], blocks[2::3, 3::9] = 2**31 - 1, -(2**31)
        return {"blocks": self.spread(blocks, 1), "block_size": size, "max_keys": None}

    def rows(self, device: torch.device | str, *shape: int) -> Pair:
        """Quantised rows whose groups of channels differ in size."""
        sizes = torch.randint(-3, 4, (*shape, self.dim // 32), device=device).exp2().repeat_interleave(32, -1)
        values, scales = reference.quantize(torch.randn_like(sizes) * sizes, format=self.format)
        if self.format == "fp4" and self.dim < 128:
            scales |= -1 << self.dim // 4  # bytes that scale no channel
        if self.format == "fp8" and self.has_negative_scales:
            scales *= torch.where(torch.rand_like(scales) < 0.1, -1, 1)
        return self.spread(values, 16), scales if len(shape) == 1 else self.spread(scales, 1)

    def spread(self, tensor: Tensor, gap: int) -> Tensor:
        """If strided, the same values in every second row, among markers."""
        if not self.strided:
            return tensor
        shape = (2 * len(tensor), *tensor.shape[1:-1], tensor.shape[-1] + gap)[: tensor.ndim]
        memory = torch.full(
            (math.prod(shape) * tensor.itemsize,), MARKER, dtype=torch.uint8, device=tensor.device
        )
        rows = memory.view(tensor.dtype).view(shape)[1::2]
        return rows[..., : tensor.shape[-1]].copy_(tensor)

    def queries_and_weights(self, device: torch.device | str, *shape: int) -> dict[str, Any]:
        q = self.rows(device, *shape, self.heads)
        weights = torch.randn((math.prod(shape), self.heads), device=device).to(self.weights_dtype)
        return {
            "q": q if self.scales_queries or self.format == "fp4" else q[0],
            "weights": self.spread(weights, 3),
        }

    def compare(self, name: str, arguments: dict[str, Any], key_norm: float) -> None:
        expected = getattr(reference, name)(**arguments, out_dtype=torch.float64)
        out = Guarded(expected.shape, self.out_dtype, expected.device, gaps=self.strided)
        found = getattr(indexer, name)(**arguments, clean=self.clean, out=out.tensor, backend=self.backend)
        if not out.guards_hold():
            raise Mismatch(f"{self}\n  bytes around out were written")

        q_norms = reference.dequantize(arguments["q"], dtype=torch.float64).norm(dim=-1).flatten(0, -2)
        size = (q_norms * arguments["weights"].abs()).sum(-1, keepdim=True) * key_norm
        is_coarse = self.format == "fp8" and self.backend != "portable" and not self.lists
        bound = size * (_FP8_TENSOR_CORE_ERROR if is_coarse else _FLOAT32_ERROR)
        is_close = (found - expected).abs() <= bound + expected.abs() * torch.finfo(self.out_dtype).eps / 2
        is_filler = found == -math.inf if self.clean or self.lists else found.isnan()
        wrong = torch.where(expected == -math.inf, ~is_filler, ~is_close)
        if wrong.any():
            raise Mismatch(
                f"{self}\n  {int(wrong.sum())} of {wrong.numel()} logits are wrong. Those at "
                f"{wrong.nonzero()[:4].tolist()} are {found[wrong][:4].tolist()}, "
                f"not {expected[wrong][:4].tolist()}"
            )


@dataclass(frozen=True)
class PackedCase(_Case):
    queries: int = 50
    keys: int = 300
    ranges: str = "causal"
    max_keys: int | None = None
    maxima_of: int | None = None  # blocks of this size

    def arguments(self, device: torch.device | str) -> dict[str, Any]:
        rows = torch.arange(self.queries, device=device)
        ends = rows + 1 + self.keys - self.queries
        starts = (ends - 1) // 37 * 37 if self.ranges == "sequences" else torch.zeros_like(rows)
        if self.ranges == "random":
            starts, ends = torch.randint(-5, self.keys + 9, (2, self.queries), device=device)
        return (
            self.queries_and_weights(device, self.queries)
            | {
                "k": self.rows(device, self.keys),
                "starts": starts.int(),
                "ends": ends.int(),
                "max_keys": self.max_keys,
            }
            | self.listed(device, self.queries, self.keys)
        )

    def check(self, device: torch.device | str) -> None:
        arguments = self.arguments(device)
        self.compare("logits", arguments, _largest_norm(arguments["k"]))
        if self.maxima_of:
            self._check_maxima(arguments, self.maxima_of)

    def _check_maxima(self, arguments: dict[str, Any], size: int) -> None:
        """The logits must be those of the plain call, and their maxima exact."""
        call = partial(indexer.logits, **arguments, out_dtype=self.out_dtype, backend=self.backend)
        plain = call()
        blocks: dict[str, Any] = {"block_size": size, "first_blocks": size % 2, "last_blocks": size % 3}
        ranges = {"starts": arguments["starts"], "ends": arguments["ends"].clamp(max=self.keys)}
        expected = reference.logit_maxima(plain, compressed=bool(self.max_keys), **ranges, **blocks)
        out = Guarded(expected.shape, torch.float32, plain.device, gaps=self.strided)
        if not torch.equal(call(maxima_out=out.tensor, **blocks), plain):
            raise Mismatch(f"{self}\n  maxima_out changes the logits")
        if not torch.equal(out.tensor, expected) or not out.guards_hold():
            raise Mismatch(
                f"{self}\n  the maxima are wrong at {(out.tensor != expected).nonzero()[:4].tolist()}"
            )


@dataclass(frozen=True)
class PagedCase(_Case):
    batch: int = 5
    next_n: int = 2
    longest: int = 200
    page_size: int = 64
    lengths: str = "causal"  # with "runs", a sequence has up to next_n rows, which `indices` tells
    blocks: int | None = None
    is_stale: bool = False  # the schedule is of other lengths

    def check(self, device: torch.device | str) -> None:
        chooser = random.Random(self.batch + self.longest)
        totals = [self.longest, *(chooser.randint(0, self.longest) for _ in range(self.batch - 1))]
        totals[2::7] = [0] * len(totals[2::7])
        keys = self.rows(device, sum(totals))
        cache, page_table = self._cache(keys, totals)
        kv_lens, indices, next_n = torch.tensor(totals, device=device), None, self.next_n
        if self.lengths == "random":
            kv_lens = kv_lens[:, None] * torch.rand((self.batch, next_n), device=device).add(0.3).clamp(max=1)
        elif self.lengths == "runs":
            indices = torch.repeat_interleave(torch.randint_like(kv_lens, 1, next_n + 1)).int()
            kv_lens = (kv_lens[indices] - torch.randint_like(indices, 5)).clamp(min=0)
            page_table, next_n = page_table[indices], 1
        kv_lens = self.spread(kv_lens.int(), 1)

        arguments = self.queries_and_weights(device, len(kv_lens), next_n)
        arguments |= {"cache": cache, "page_table": self.spread(page_table, 1), "kv_lens": kv_lens}
        arguments |= {"indices": indices, "max_keys": self.longest + 3 if self.strided else None}
        if self.lists:
            arguments |= self.listed(device, len(kv_lens) * next_n, self.longest)
        elif self.blocks or self.is_stale:
            options: dict[str, Any] = {"next_n": next_n, "indices": indices, "blocks": self.blocks}
            lengths = kv_lens.flip(0) // 2 if self.is_stale else kv_lens
            arguments["schedule"] = indexer.schedule(lengths, **options)
            if not torch.equal(arguments["schedule"], reference.schedule(lengths, **options)):
                raise Mismatch(f"{self}\n  the schedule is wrong: {arguments['schedule'].tolist()}")
        self.compare("paged_logits", arguments, _largest_norm(keys))

    def _cache(self, keys: Pair, totals: list[int]) -> tuple[Tensor, Tensor]:
        """Shuffled pages. Slots that are not in use hold NaN, and such entries of the table no page."""
        device, counts = keys[0].device, [math.ceil(total / self.page_size) for total in totals]
        shape = (sum(counts) + 1, 1 + self.strided, self.page_size, 1, keys[0].shape[-1] + 4)
        cache = torch.full(shape, MARKER, dtype=torch.uint8, device=device)[:, -1]
        page_table = torch.full((len(totals), max(counts) + 1), 2**31 - 1, dtype=torch.int32)
        order = iter(torch.randperm(len(cache)).tolist())
        for row, count in zip(page_table, counts, strict=True):
            row[:count] = torch.tensor(list(itertools.islice(order, count)))
        tokens = torch.cat([torch.arange(total) for total in totals])
        pages = page_table[torch.repeat_interleave(torch.tensor(totals)), tokens // self.page_size]
        slots = pages.to(device), tokens.to(device) % self.page_size
        values, scales = page_views(cache)
        values[slots] = as_bytes(keys[0])
        scales[slots] = torch.stack([keys[1].view(torch.int32) >> 8 * i for i in range(4)], -1).to(
            torch.uint8
        )
        return cache, page_table.to(device)


def _largest_norm(keys: Pair) -> float:
    return float(reference.dequantize(keys).norm(dim=-1).max())


def verify(kernel: Kernel, device: torch.device | str) -> None:
    own: dict[str, Any] = {"format": kernel["serves"]["format"][0], "backend": kernel["backend"]}
    expect_kernel(kernel, indexer.logits, PackedCase(**own).arguments("cpu") | {"backend": kernel["backend"]})
    torch.manual_seed(0)
    for mixture in mixtures(PACKED_CHOICES, _CASES):
        PackedCase(**own, **mixture).check(device)
    for mixture in mixtures(PAGED_CHOICES, 2 * _CASES):
        PagedCase(**own, **mixture).check(device)
    for mixture in mixtures(SMALL_CHOICES, _CASES // 2):
        PagedCase(**own, **mixture).check(device)
    for rare in (_LIST_CHOICES, _WIDE_CHOICES)[: 1 + (own["format"] == "fp8")]:
        for case, choices in ((PackedCase, PACKED_CHOICES), (PagedCase, PAGED_CHOICES)):
            known = {name: values for name, values in rare.items() if hasattr(case, name)}
            for mixture in mixtures(choices | known, _CASES // 2):
                case(**own, **mixture).check(device)
