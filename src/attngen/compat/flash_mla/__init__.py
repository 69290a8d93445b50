"""The MLA functions of FlashMLA's `flash_mla` package, on attngen's kernels.

As there, a sink scales the output down but is left out of the LSE, and a row that sees no key has an LSE of
+inf.
"""

from attngen.compat.flash_mla import flash_mla_interface, fused_norm_rope_attn_rope_cast
from attngen.compat.flash_mla._calls import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_sparse_fwd_small_heads,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
    get_mla_decoding_metadata,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_interface",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "fused_norm_rope_attn_rope_cast",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]
