from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(name="blank", template="blank/kernel.cu.j2", axes=(), backends=(portable(threads=32),))
