"""Plans a paged call from its lengths, stages its keys, and joins its parts. Calls run without it too."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="agenda",
    template="attention/agenda/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256),),
)
