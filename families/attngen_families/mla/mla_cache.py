"""Writing and reading a latent cache. Its format and widths, and RoPE's options, are chosen at run time."""

from attngen_families.common import DTYPE, portable
from attngen_families.family import Family

FAMILY = Family(
    name="mla_cache", template="mla/cache/kernel.cu.j2", axes=(DTYPE,), backends=(portable(threads=128),)
)
