"""The calls that the indexer's logits and the gapped product are timed on."""

from functools import partial

import torch

from attngen._core.formats import FP8
from attngen._core.verifying.verdicts import Kernel
from attngen._core.verifying.workloads import Kind, Workload, Workloads, shuffled_pages
from attngen._families.indexer.cache import new_cache
from attngen._families.indexer.gapped_gemm import gapped_gemm
from attngen._families.indexer.logits import logits, paged_logits
from attngen._families.indexer.reference.formats import Format, encode, write_slots

_DIM, _WIDE_DIM, _PAGE_SIZE = 128, 256, 64
_DISTINCT_PAGES = 64  # the others repeat their values
_SCALE_BLOCK, _HEAD_SPLITS = 128, (128, 64, 128)

# The last queries of one sequence, its keys, the heads and their size.
_PACKED = {
    "prompt": (1500, 12_000, 64, _DIM),
    "few_heads": (3000, 3000, 32, _DIM),
    "wide": (900, 9000, 32, _WIDE_DIM),
}
# Requests' lengths, and the queries of each.
_PAGED = {"decode": ([9000, 30_000, 17_000] * 12, 1), "drafts": ([21_000, 13_000] * 12, 4)}
# m, n and k. Pairs of blocks take the last two.
_PRODUCTS = {
    "decode": (96, 32_768, 512),
    "prompt": (3000, 16_384, 512),
    "deep": (3900, 8192, 4096),
    "tall": (7000, 3072, 1536),
}


def workloads(kernel: Kernel, kinds: list[Kind], device: torch.device) -> Workloads:
    if kernel["family"] == "gapped_gemm":
        yield from ((name, _product(kernel, device, *shape)) for name, shape in _PRODUCTS.items())
        return
    format: Format = kinds[0]["format"][0]
    for name, (queries, keys, heads, dim) in _PACKED.items():
        if format == "fp8" or dim == _DIM:
            q, k = (
                encode(torch.randn(*rows, dim, device=device), format) for rows in [(queries, heads), (keys,)]
            )
            ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device=device)
            arguments = q, k, torch.randn(queries, heads, device=device), torch.zeros_like(ends), ends
            yield name, Workload(partial(logits, *arguments, backend=kernel["backend"]))
    yield from ((name, _paged(kernel, device, format, *shape)) for name, shape in _PAGED.items())


def _paged(
    kernel: Kernel, device: torch.device, format: Format, lengths: list[int], queries: int
) -> Workload:
    table, kv_lens = shuffled_pages(lengths, _PAGE_SIZE, device)
    pages = new_cache(_DISTINCT_PAGES, _PAGE_SIZE, _DIM, format=format, device=device)
    slots = torch.arange(_DISTINCT_PAGES * _PAGE_SIZE, device=device)
    keys = torch.randn(len(slots), _DIM, device=device)
    write_slots(pages, (slots // _PAGE_SIZE, slots % _PAGE_SIZE), keys, power_of_two=False)
    cache = pages.repeat(-(-table.numel() // _DISTINCT_PAGES), 1, 1, 1)
    weights = torch.randn(len(lengths), queries, 64, device=device)
    q = encode(torch.randn(*weights.shape, _DIM, device=device), format)
    return Workload(partial(paged_logits, q, cache, weights, table, kv_lens, backend=kernel["backend"]))


def _product(kernel: Kernel, device: torch.device, m: int, n: int, k: int) -> Workload:
    a, b = (torch.randn(rows, k, device=device).to(FP8) for rows in (m, n))
    a_scales, b_scales = (
        torch.rand(rows, k // _SCALE_BLOCK, device=device) for rows in (m, n // _SCALE_BLOCK)
    )
    left, gap, right = _HEAD_SPLITS
    out = torch.zeros(m, n + n // (left + right) * gap, dtype=torch.bfloat16, device=device)
    options = {"head_splits": _HEAD_SPLITS, "out": out, "backend": kernel["backend"]}
    return Workload(partial(gapped_gemm, a, a_scales, b, b_scales, **options))
