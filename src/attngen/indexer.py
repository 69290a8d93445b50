"""DeepSeek's sparse-attention indexer, which scores every key cheaply and picks those worth attending to."""

from attngen._families.indexer.cache import append, gather, new_cache, quantize
from attngen._families.indexer.gapped_gemm import gapped_gemm
from attngen._families.indexer.key_blocks import block_maxima, expand, logit_maxima
from attngen._families.indexer.logits import logits, paged_logits, schedule
from attngen._families.indexer.select import paged_select, select
from attngen._families.indexer.topk import topk

__all__ = [
    "append",
    "block_maxima",
    "expand",
    "gapped_gemm",
    "gather",
    "logit_maxima",
    "logits",
    "new_cache",
    "paged_logits",
    "paged_select",
    "quantize",
    "schedule",
    "select",
    "topk",
]
