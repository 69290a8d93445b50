"""Attention for inference and training, on a CUDA library that `gen-kernels` builds ahead of time."""

from attngen import buffers, distributed, indexer, linear, mla, reference, rope
from attngen._core.bad_values import check, on_bad_value
from attngen._core.errors import BadValueError, NoKernelError
from attngen._core.planning import explain, workspace_size
from attngen._families.attention.api import attention, attention_kv, attention_qkv
from attngen._families.attention.backward import Gradients, attention_backward
from attngen._families.attention.mask import Mask
from attngen._families.attention.merge import merge
from attngen._families.attention.paged import paged_attention
from attngen._families.attention.sage_quantize import sage_quantize
from attngen._families.attention.sage_scales import SageScales
from attngen._families.attention.shared_prefixes import find_shared_prefixes
from attngen._families.attention.t5 import t5_bias
from attngen._families.attention.variant import BoundVariant, Variant
from attngen._families.cache.append_kv import append_kv
from attngen._families.cache.compact_kv import compact_kv
from attngen._families.cache.move_kv import move_kv
from attngen._families.generation.beam_search import BeamSearch
from attngen._families.generation.decoder import Decoder
from attngen._families.generation.sample import sample
from attngen._families.pooling.compress_kv import compress_kv
from attngen._layer import AttentionLayer, Batch, BlockIndexer, Compressor, KVPool, RowIndexer
from attngen_families.release import __version__

__all__ = [
    "AttentionLayer",
    "BadValueError",
    "Batch",
    "BeamSearch",
    "BlockIndexer",
    "BoundVariant",
    "Compressor",
    "Decoder",
    "Gradients",
    "KVPool",
    "Mask",
    "NoKernelError",
    "RowIndexer",
    "SageScales",
    "Variant",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_kv",
    "attention_qkv",
    "buffers",
    "check",
    "compact_kv",
    "compress_kv",
    "distributed",
    "explain",
    "find_shared_prefixes",
    "indexer",
    "linear",
    "merge",
    "mla",
    "move_kv",
    "on_bad_value",
    "paged_attention",
    "reference",
    "rope",
    "sage_quantize",
    "sample",
    "t5_bias",
    "workspace_size",
]
