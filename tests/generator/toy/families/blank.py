from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(name="blank", axes=(), backends=(portable(threads=32),))
