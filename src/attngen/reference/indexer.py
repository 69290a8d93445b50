"""`attngen.indexer` in plain PyTorch."""

from ._gapped_gemm import gapped_gemm
from ._index_cache import append, dequantize, gather, quantize
from ._index_logits import logits, paged_logits
from ._index_schedule import schedule
from ._select import paged_select, select
from ._topk import topk

__all__ = [
    "append",
    "dequantize",
    "gapped_gemm",
    "gather",
    "logits",
    "paged_logits",
    "paged_select",
    "quantize",
    "schedule",
    "select",
    "topk",
]
