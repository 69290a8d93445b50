"""A step of generation: penalties and bans, sampling, and the reasons to stop."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="decoder", axes=(), backends=(portable(threads=1024),))
