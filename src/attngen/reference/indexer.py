"""`attngen.indexer` in plain PyTorch."""

from attngen._families.indexer.reference.cache import append, dequantize, gather, quantize
from attngen._families.indexer.reference.gapped_gemm import gapped_gemm
from attngen._families.indexer.reference.key_blocks import block_maxima, expand, logit_maxima
from attngen._families.indexer.reference.logits import logits, paged_logits
from attngen._families.indexer.reference.schedule import schedule
from attngen._families.indexer.reference.select import paged_select, select
from attngen._families.indexer.reference.topk import topk

__all__ = [
    "append",
    "block_maxima",
    "dequantize",
    "expand",
    "gapped_gemm",
    "gather",
    "logit_maxima",
    "logits",
    "paged_logits",
    "paged_select",
    "quantize",
    "schedule",
    "select",
    "topk",
]
