"""`attngen.indexer` in plain PyTorch."""

from ._gapped_gemm import gapped_gemm
from ._index_cache import append, dequantize, gather, quantize
from ._index_logits import logits, paged_logits
from ._index_schedule import schedule
from ._topk import topk

__all__ = [
    "append",
    "dequantize",
    "gapped_gemm",
    "gather",
    "logits",
    "paged_logits",
    "quantize",
    "schedule",
    "topk",
]
