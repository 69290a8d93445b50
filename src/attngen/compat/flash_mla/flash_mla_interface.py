"""The module from which the engines import some of the package's names.

It defines nothing, since it is loaded a second time where the package also goes by the name `flash_mla`.
"""

from attngen.compat.flash_mla._calls import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
)

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
