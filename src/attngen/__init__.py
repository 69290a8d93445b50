"""Attention for inference, on a CUDA library that `gen-kernels` builds ahead of time."""

from attngen import buffers, distributed, indexer, mla, reference, rope
from attngen._append_kv import append_kv
from attngen._attention import attention, attention_kv, attention_qkv
from attngen._bad_values import check, on_bad_value
from attngen._beam_search import BeamSearch
from attngen._compact_kv import compact_kv
from attngen._decoder import Decoder
from attngen._errors import BadValueError, NoKernelError
from attngen._layer import AttentionLayer, Batch, KVPool
from attngen._mask import Mask
from attngen._merge import merge
from attngen._move_kv import move_kv
from attngen._paged_attention import paged_attention
from attngen._planning import explain, workspace_size
from attngen._release import __version__
from attngen._sage_quantize import sage_quantize
from attngen._sage_scales import SageScales
from attngen._sample import sample
from attngen._t5 import t5_bias
from attngen._variant import BoundVariant, Variant

__all__ = [
    "AttentionLayer",
    "BadValueError",
    "Batch",
    "BeamSearch",
    "BoundVariant",
    "Decoder",
    "KVPool",
    "Mask",
    "NoKernelError",
    "SageScales",
    "Variant",
    "__version__",
    "append_kv",
    "attention",
    "attention_kv",
    "attention_qkv",
    "buffers",
    "check",
    "compact_kv",
    "distributed",
    "explain",
    "indexer",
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
