"""Writing and reading a latent cache. Its format and widths, and RoPE's options, are chosen at run time."""

from attngen_generator._families._common import DTYPE, portable
from attngen_generator._family import Family

FAMILY = Family(name="mla_cache", axes=(DTYPE,), backends=(portable(threads=128),))
