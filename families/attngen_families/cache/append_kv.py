"""Normalising, rotating, quantising and caching new tokens."""

from typing import Annotated

from attngen_families.axes import Variant
from attngen_families.cache import fields
from attngen_families.common import ALL_SMS, DTYPE, number
from attngen_families.dtypes import ACTIVATIONS, E5M2, FP4, FP8, FP8_BYTES, FP32, INDEX, INT8, INT32, like
from attngen_families.family import Backend, Family, Tiles
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, POSITIVE, Flag, In, Int, Out, Real, Tensor, excludes, needs
from attngen_families.shapes import ONE_VALUE


def _resources(_: Tiles, fixed: Variant) -> Tiles:
    # From SM 100 on, the same code needs a few more registers.
    return {"threads": 128, "shared_bytes": 0, "blocks_per_sm": 6 if number(fixed, "sm") < 100 else 5}


# Cache formats, norms and RoPE's options are chosen at run time.
FAMILY = Family(
    name="append_kv",
    template="cache/append_kv/kernel.cu.j2",
    axes=(DTYPE,),
    backends=(Backend("portable", ALL_SMS, derive=_resources),),
)

_Scale = Annotated[
    Tensor | None, In((ONE_VALUE, "kv_heads", "batch kv_heads"), FP32, "real = stored * scale; INT8 needs it")
]
_BlockScales = Annotated[
    Tensor | None, Out("pages page_size kv_heads ~dim/16", FP8_BYTES, "for an FP4 cache", aligned=2)
]
_NormWeight = Annotated[
    Tensor | None,
    In("dim", FP32 + like("k"), "multiplies each normalised head, in its own dtype", aligned=16),
]
_LengthsAfter = Annotated[
    Tensor | None,
    Out(
        "batch",
        INT32,
        "gets kv_lens plus the new tokens, which kv_lens then leaves out; without a page_table, sequence i "
        "has page i",
        aligned=ELEMENT,
    ),
]
_Sections = Annotated[list[int] | None, Int("how many frequencies take each row of positions", length=3)]
_SectionsInterleaved = Annotated[bool, Flag("the rows take turns, rather than a run each")]
_SECTION_RULES = (*needs("mrope_interleaved", "mrope_sections"), *needs("mrope_sections", "positions"))


class AppendKv(Operation, name="append_kv"):
    """Fields that attention also has mean the same here. The tables rotate k, and q if it is given.

    A token with a bad length, page, slot, position or scale is reported and not written, and its rotated
    queries are NaN. What is written must overlap no other tensor.
    """

    k: Annotated[Tensor, In("... kv_heads dim", ACTIVATIONS, aligned=16)]
    v: Annotated[Tensor, In("... kv_heads dim_v", like("k"), aligned=16)]
    k_cache: Annotated[
        Tensor,
        Out(
            "pages page_size kv_heads ~dim",
            like("k") + FP8 + E5M2 + INT8 + FP4,
            "dim / 2 for FP4",
            aligned=16,
        ),
    ]
    v_cache: Annotated[Tensor, Out("pages page_size kv_heads ~dim_v", like("k_cache"), aligned=16)]
    page_table: fields.OptionalPageTable = None
    kv_lens: fields.KvLens = None
    slot_mapping: fields.SlotMapping = None
    cu_seqlens_q: fields.CuSeqlensQ = None
    q_lens: fields.QLens = None
    kv_starts: fields.KvStarts = None
    kept_tokens: fields.KeptTokens = None
    ring_size: fields.RingSize = None
    k_scale: _Scale = None
    v_scale: _Scale = None
    k_block_scales: _BlockScales = None
    v_block_scales: _BlockScales = None
    q: Annotated[
        Tensor | None, Out("... heads dim", like("k"), "only read, with q_out", aligned=16, unless="q_out")
    ] = None
    q_out: Annotated[Tensor | None, Out("... heads dim", like("q"), aligned=16, may_be=("q",))] = None
    rope_cos: Annotated[Tensor | None, fields.rope_cos_for("k")] = None
    rope_sin: Annotated[Tensor | None, fields.ROPE_SIN] = None
    rope_interleaved: fields.RopeInterleaved = False
    positions: Annotated[
        Tensor | None, In(("...", "3 ..."), INDEX, "3 rows with sections; by default they follow kv_lens")
    ] = None
    mrope_sections: _Sections = None
    mrope_interleaved: _SectionsInterleaved = False
    norm_eps: Annotated[
        float | None,
        Real("gives each head of q and k an RMS norm before RoPE", least=POSITIVE, zero_is_default=True),
    ] = None
    q_norm_weight: _NormWeight = None
    k_norm_weight: _NormWeight = None
    norm_v: Annotated[bool, Flag("v gets the norm too, with no weight")] = False
    kv_lens_out: _LengthsAfter = None

    groups = fields.NEW_TOKENS
    checked_first = ("k", "cu_seqlens_q")
    writes_caches = True
    rules = (
        *fields.placing_rules("k", "kv_lens_out"),
        *needs("kv_lens_out", "kv_lens"),
        *excludes("kv_lens_out", "cu_seqlens_q", "q_lens"),
        *needs("kv_starts ring_size", "page_table", what="a page table"),
        *fields.RING_RULES,
        *needs("q_out", "q"),
        *needs("q", "rope_cos", "norm_eps", what="rope or norm_eps"),
        *fields.rope_rules("mrope_sections mrope_interleaved"),
        *needs("q_norm_weight k_norm_weight norm_v", "norm_eps"),
        *needs("q_norm_weight", "q"),
        *_SECTION_RULES,
    )


class Rotate(Operation, name="rotate"):
    """RoPE alone, as append_kv applies it to q."""

    x: Annotated[
        Tensor, Out("batch? tokens heads dim", ACTIVATIONS, "only read, with out", aligned=16, unless="out")
    ]
    out: Annotated[Tensor | None, Out("batch? tokens heads dim", like("x"), aligned=16, may_be=("x",))] = None
    rope_cos: Annotated[Tensor, fields.rope_cos_for("x")]
    rope_sin: Annotated[Tensor, fields.ROPE_SIN]
    rope_interleaved: fields.RopeInterleaved = False
    positions: Annotated[Tensor, In(("batch? tokens", "3 batch? tokens"), INDEX, "3 rows with sections")]
    mrope_sections: _Sections = None
    mrope_interleaved: _SectionsInterleaved = False

    rules = _SECTION_RULES
