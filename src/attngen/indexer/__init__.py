"""DeepSeek's sparse-attention indexer, which scores every key cheaply and picks those worth attending to."""

from attngen.indexer._cache import append, gather, new_cache, quantize
from attngen.indexer._gapped_gemm import gapped_gemm
from attngen.indexer._logits import logits, paged_logits, schedule
from attngen.indexer._select import paged_select, select
from attngen.indexer._topk import topk

__all__ = [
    "append",
    "gapped_gemm",
    "gather",
    "logits",
    "new_cache",
    "paged_logits",
    "paged_select",
    "quantize",
    "schedule",
    "select",
    "topk",
]
