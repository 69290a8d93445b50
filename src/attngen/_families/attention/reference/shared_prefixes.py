"""The groups of requests that share their first pages."""

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.declared import checked
from attngen_families.attention.shared_prefixes import FindSharedPrefixes

MOST_REQUESTS = 1024
FEWEST_KEYS = 256


def find_shared_prefixes(
    page_table: Tensor, kv_lens: Tensor, *, page_size: int, out: Tensor | None = None
) -> Tensor:
    """`attngen.find_shared_prefixes` in plain PyTorch."""
    out = result_for(kv_lens, out)
    arguments = {"page_table": page_table, "kv_lens": kv_lens, "out": out, "page_size": page_size}
    checked(FindSharedPrefixes, arguments)
    out[:, 0], out[:, 1] = -1, 0
    if len(out) > MOST_REQUESTS or not len(out):
        return out
    common = _common_keys(page_table, kv_lens, min(page_size, 1 << 31))
    for request in common.any(1).nonzero().flatten().tolist():
        keys = _best_length(common[request])
        first = min(request, int((common[request] >= keys).nonzero()[0]))
        out[request, 0], out[request, 1] = (common[first] == keys).nonzero()[0, 0], keys
    return out


def result_for(kv_lens: Tensor, out: Tensor | None) -> Tensor:
    batch = require_tensor("kv_lens", kv_lens).numel()
    return kv_lens.new_empty(batch, 2) if out is None else out


def _common_keys(page_table: Tensor, kv_lens: Tensor, page_size: int) -> Tensor:
    """[batch, batch]: those of whole pages that come before the last key of both, or 0 for too few."""
    full_pages = (kv_lens.long() - 1) // page_size
    is_full = torch.arange(page_table.shape[1], device=page_table.device) < full_pages[:, None]
    rows = zip(page_table, is_full, strict=True)
    pages = torch.stack([((page_table == row) & is_full & full).cumprod(1).sum(1) for row, full in rows])
    keys = pages.fill_diagonal_(0) * page_size
    return keys.masked_fill(keys < FEWEST_KEYS, 0)


def _best_length(common: Tensor) -> int:
    """The one that spares each member the most keys, and of two such the longer."""
    lengths = set(common.tolist())
    return int(max(lengths, key=lambda keys: (keys - keys // (1 + int((common >= keys).sum())), keys)))
