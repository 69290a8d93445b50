"""A step of generation: penalties and bans, sampling, and the reasons to stop."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="decoder", template="generation/decoder/kernel.cu.j2", axes=(), backends=(portable(threads=1024),)
)
