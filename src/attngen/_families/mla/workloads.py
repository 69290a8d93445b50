"""The calls that a kernel of latent attention is timed on."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.verdicts import Kernel
from attngen._core.verifying.workloads import Kind, Workload, Workloads, shuffled_pages
from attngen._families.mla import attend
from attngen._families.mla.cases.calls import CACHE_DTYPES, PACKED_ROW_BYTES
from attngen._families.mla.reference import rows

_PAGE_SIZE = 64
_DISTINCT_PAGES = 64  # the others repeat their values, which is quicker to make and no quicker to read

# Requests' lengths, and the tokens and heads of each.
_DENSE = {
    "few_heads": ([1500, 4100, 2700] * 24, 1, 16),
    "drafts": ([2100, 3300] * 16, 2, 128),
    "long": ([41_000], 1, 64),
}
# Queries, heads, and the keys of each among so many.
_SPARSE = {"sparse_decode": (160, 128, 1024, 200_000), "sparse_prefill": (1500, 64, 512, 16_384)}
# Requests, heads, and the keys that all share, before their own.
_SHARED = {"one_prefix": (96, 16, 4096, 700), "long_prefix": (24, 8, 32_768, 300)}


def workloads(kernel: Kernel, kinds: list[Kind], device: torch.device) -> Workloads:
    calls = _Calls({axis: values[0] for axis, values in kinds[0].items()}, kernel["backend"], device)
    if kinds[0]["shared_prefixes"] == [True]:
        yield from ((name, calls.sharing(*shape)) for name, shape in _SHARED.items())
        return
    if not calls.is_v4:
        yield from ((name, calls.dense(*shape)) for name, shape in _DENSE.items())
    yield from ((name, calls.sparse(*shape)) for name, shape in _SPARSE.items())


class _Calls:
    def __init__(self, variant: dict[str, Any], backend: str, device: torch.device) -> None:
        self._device, self._format = device, variant["kv_dtype"]
        self._dtype = torch.float16 if variant["dtype"] == "fp16" else torch.bfloat16
        self._width = variant["latent_dim"] + variant["rope_dim"]
        self.is_v4 = self._format in ("packed_v4", "packed_v41")
        self._options = {"scale": self._width**-0.5, "rope_dim": variant["rope_dim"], "backend": backend}
        self._options["scales_after"] = "page" if self.is_v4 else None
        self._pages = self._distinct_pages()

    def dense(self, lengths: list[int], tokens: int, heads: int) -> Workload:
        return self._decode(*shuffled_pages(lengths, _PAGE_SIZE, self._device), tokens, heads)

    def sharing(self, requests: int, heads: int, shared: int, own: int) -> Workload:
        table, lengths = shuffled_pages([shared + own] * requests, _PAGE_SIZE, self._device)
        table[1:, : shared // _PAGE_SIZE] = table[0, : shared // _PAGE_SIZE]
        table = torch.unique(table, return_inverse=True)[1].int()  # so that the cache needs no other pages
        return self._decode(
            table, lengths, 1, heads, shared_prefixes=table.new_tensor([[0, shared]] * requests)
        )

    def sparse(self, queries: int, heads: int, chosen: int, keys: int) -> Workload:
        indices = torch.randint(keys, (queries, chosen), dtype=torch.int32, device=self._device)
        q, cache = self._normal(queries, heads), self._cache(-(-keys // _PAGE_SIZE))
        return Workload(partial(attend.sparse, q, cache, indices, **self._options))

    def _decode(self, table: Tensor, lengths: Tensor, tokens: int, heads: int, **options: Any) -> Workload:
        q, cache = self._normal(len(table), tokens, heads), self._cache(int(table.max()) + 1)
        return Workload(
            partial(attend.decode, q, cache, table, lengths, causal=True, **self._options, **options)
        )

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, self._width, dtype=self._dtype, device=self._device)

    def _cache(self, pages: int) -> Tensor:
        return self._pages.repeat(-(-pages // _DISTINCT_PAGES), 1, 1, 1)

    def _distinct_pages(self) -> Tensor:
        stored = CACHE_DTYPES.get(self._format, self._dtype)
        shape = _DISTINCT_PAGES, _PAGE_SIZE, 1, PACKED_ROW_BYTES.get(self._format, self._width)
        pages = torch.empty(shape, dtype=stored, device=self._device)
        slots = torch.arange(_DISTINCT_PAGES * _PAGE_SIZE, device=self._device)
        place = slots // _PAGE_SIZE, slots % _PAGE_SIZE
        rows.write_rows(pages, place, self._normal(len(slots)), None, self._options["scales_after"])
        return pages
