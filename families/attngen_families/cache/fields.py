"""The fields and rules that operations on a paged cache share."""

from typing import Annotated

from attngen_families.dtypes import FP32, INDEX, like
from attngen_families.parameters import Flag, In, Int, Rule, Tensor, excludes, indices, needs

# Where tokens lie.
PAGE_TABLE = indices("batch ~pages")
PageTable = Annotated[Tensor, PAGE_TABLE]
KvStarts = Annotated[Tensor | None, indices("batch", "each sequence's first slot")]
KeptTokens = Annotated[int | None, Int("how many first tokens a ring never overwrites", least=0)]
RingSize = Annotated[int | None, Int("bounds each sequence to this many slots", least=0)]
RING_RULES = (*needs("kept_tokens", "ring_size"), *excludes("ring_size", "kv_starts"))

# Where new tokens go.
NEW_TOKENS = {"...": {"cu_seqlens_q": "tokens", "slot_mapping": "batch? tokens", "": "batch tokens"}}
OptionalPageTable = Annotated[Tensor | None, PAGE_TABLE]
KvLens = Annotated[Tensor | None, indices("batch", "the new tokens included")]
SlotMapping = Annotated[
    Tensor | None, In("...", INDEX, "in place of page_table and kv_lens: page * page_size + offset, or -1")
]
CuSeqlensQ = Annotated[Tensor | None, indices("batch+1", "offsets of ragged tokens")]
QLens = Annotated[Tensor | None, indices("batch", "how many leading tokens are real")]


def placing_rules(tokens: str, *other_ways: str) -> tuple[Rule, ...]:
    return (
        *excludes("page_table kv_lens", "slot_mapping"),
        *needs(
            tokens, "page_table", "slot_mapping", *other_ways, what="page_table and kv_lens, or slot_mapping"
        ),
        *needs("page_table", "kv_lens"),
    )


# How they are rotated.
ROPE_SIN = In("positions frequencies", like("rope_cos"), label="rope's sin")
RopeInterleaved = Annotated[bool, Flag("pairs neighbouring channels (GPT-J), not halves (NeoX)")]


def rope_cos_for(tokens: str) -> In:
    doc = "the first 2 * frequencies channels rotate"
    return In("positions frequencies", FP32 + like(tokens), doc, label="rope's cos")


def rope_rules(options: str) -> tuple[Rule, ...]:
    """`options` are the operation's own that need the tables."""
    return (
        *needs("rope_sin", "rope_cos"),
        *needs("rope_cos", "rope_sin"),
        *needs(f"{options} positions rope_interleaved", "rope_cos", what="rope"),
        *needs("rope_cos", "positions", "kv_lens", what="positions when there is a slot_mapping"),
    )
