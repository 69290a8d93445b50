"""Lays a step's requests end to end, for the family mla to share among the multiprocessors."""

from attngen_generator._families._common import portable
from attngen_generator._family import Family

FAMILY = Family(
    name="mla_schedule", axes=(), backends=(portable(threads=256),), template="mla/schedule.cu.j2"
)
