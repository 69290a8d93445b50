"""One attention layer as an engine sees it."""

from attngen._layer.batch import Batch
from attngen._layer.layer import AttentionLayer
from attngen._layer.pool import KVPool

__all__ = ["AttentionLayer", "Batch", "KVPool"]
