"""Lays a step's requests end to end, for the family mla to share among the multiprocessors."""

from attngen_families.common import portable
from attngen_families.family import Family

FAMILY = Family(
    name="mla_schedule", template="mla/schedule.cu.j2", axes=(), backends=(portable(threads=256),)
)
