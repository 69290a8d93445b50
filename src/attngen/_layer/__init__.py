"""One attention layer as an engine sees it."""

from attngen._layer.batch import Batch
from attngen._layer.block_choice import BlockIndexer
from attngen._layer.compression import Compressor, RowIndexer
from attngen._layer.layer import AttentionLayer
from attngen._layer.pool import KVPool

__all__ = ["AttentionLayer", "Batch", "BlockIndexer", "Compressor", "KVPool", "RowIndexer"]
