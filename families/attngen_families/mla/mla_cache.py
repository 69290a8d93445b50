"""Writing and reading the latent cache of multi-head latent attention.

A cache's rows are latent_dim + rope_dim wide, in the activations' dtype or FP8. Or they are packed into 656
uint8: 512 FP8, a float32 scale for each 128 of them, and 64 bf16. Rows of 512 channels are packed as in
DeepSeek-V4 and V4.1, with the scales after each row or after all the rows of a page:
  584 bytes   448 FP8 and 64 bf16; an exponent for each 64 FP8, and a pad; always after the page
  528 bytes   512 FP8; an exponent for each 32
  288 bytes   512 FP4; an FP8 scale for each 16
"""

from typing import Annotated

from attngen_families.cache import fields
from attngen_families.common import DTYPE, portable
from attngen_families.dtypes import ACTIVATIONS, CPU_FP64, FP8, FP32, INDEX, INT32, UINT8, like
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Tensor, excludes, indices, needs
from attngen_families.shapes import ONE_VALUE

# The cache's format and widths, and RoPE's options, are chosen at run time.
FAMILY = Family(
    name="mla_cache", template="mla/cache/kernel.cu.j2", axes=(DTYPE,), backends=(portable(threads=128),)
)

ALIGNMENT = "rows are aligned to 16 bytes, or with scales after the page just the pages"
_CACHE = "pages page_size 1 ~width"
ScalesAfterRow = Annotated[bool, Flag("rows of 528 or 288 bytes need this or the next")]
ScalesAfterPage = Annotated[bool, Flag()]
LAYOUT_RULES = excludes("scales_after_row", "scales_after_page")
_CacheScale = Annotated[Tensor | None, In(ONE_VALUE, FP32, "for an FP8 cache; real = stored * scale")]


class MlaAppend(Operation, name="mla_append"):
    """Fields that attngen_append_kv_params also has mean the same here. rope_cos and rope_sin rotate k_pe,
    and q_pe if it is given.
    """

    latent: Annotated[Tensor, In("... latent_dim", ACTIVATIONS, aligned=16)]
    k_pe: Annotated[Tensor | None, In("... rope_dim", like("latent"), "absent if that is 0", aligned=16)] = (
        None
    )
    cache: Annotated[Tensor, Out(_CACHE, like("latent") + FP8 + UINT8, ALIGNMENT)]
    page_table: fields.OptionalPageTable = None
    kv_lens: fields.KvLens = None
    slot_mapping: fields.SlotMapping = None
    cu_seqlens_q: fields.CuSeqlensQ = None
    q_lens: fields.QLens = None
    cache_scale: _CacheScale = None
    q_pe: Annotated[
        Tensor | None,
        Out("... heads rope_dim", like("k_pe"), "only read, with q_pe_out", aligned=16, unless="q_pe_out"),
    ] = None
    q_pe_out: Annotated[
        Tensor | None, Out("... heads rope_dim", like("q_pe"), aligned=16, may_be=("q_pe",))
    ] = None
    k_pe_out: Annotated[
        Tensor | None, Out("... rope_dim", like("k_pe"), "may be k_pe", aligned=16, may_be=("k_pe",))
    ] = None
    rope_cos: Annotated[Tensor | None, fields.rope_cos_for("k_pe")] = None
    rope_sin: Annotated[Tensor | None, fields.ROPE_SIN] = None
    rope_interleaved: fields.RopeInterleaved = False
    positions: Annotated[Tensor | None, In("...", INDEX, "by default they follow kv_lens")] = None
    scales_after_row: ScalesAfterRow = False
    scales_after_page: ScalesAfterPage = False

    groups = fields.NEW_TOKENS
    checked_first = ("latent", "cu_seqlens_q")
    writes_caches = True
    rules = (
        *fields.placing_rules("latent"),
        *needs("q_pe_out", "q_pe"),
        *needs("k_pe_out rope_cos", "k_pe"),
        *fields.rope_rules("q_pe k_pe_out"),
        *LAYOUT_RULES,
    )


class MlaLoad(Operation, name="mla_load"):
    """Lays the sequences end to end, and dequantises their tokens from number `start` on."""

    cache: Annotated[Tensor, In(_CACHE, like("out") + FP8 + UINT8, ALIGNMENT)]
    page_table: fields.PageTable
    kv_lens: Annotated[Tensor, indices("batch")]
    cache_scale: _CacheScale = None
    start: Annotated[int, Int(least=0)] = 0
    out: Annotated[
        Tensor, Out("count width", ACTIVATIONS, "rows past the last sequence's end become 0", aligned=16)
    ]
    cu_seqlens: Annotated[Tensor, Out("batch+1", INT32, "the sequences' offsets in out", aligned=ELEMENT)]
    cu_seqlens_q: Annotated[
        Tensor | None, indices("batch+1", "the offsets of queries that will attend out")
    ] = None
    narrowed_q: Annotated[
        Tensor | None,
        Out(
            "batch+1",
            INT32,
            "the same, with none for the sequences before and after those in out",
            aligned=ELEMENT,
        ),
    ] = None
    scales_after_row: ScalesAfterRow = False
    scales_after_page: ScalesAfterPage = False

    checked_first = ("out", "kv_lens")
    rules = (*needs("cu_seqlens_q", "narrowed_q"), *needs("narrowed_q", "cu_seqlens_q"), *LAYOUT_RULES)


class MlaPrefix(Operation, name="mla_prefix"):
    """Starts a prefill over cached prefixes: gives each sequence's number of tokens before its new ones, for
    attngen_mla_load.

    A sequence is bad if that is negative, exceeds `capacity`, or ends past `covered` with the prefixes laid
    end to end. It then gets no prefix, and NaN in its first key, which all its queries see.
    """

    kv_lens: Annotated[Tensor, indices("batch", "the new tokens included")]
    cu_seqlens_q: fields.CuSeqlensQ = None
    latent: Annotated[Tensor, In((), ACTIVATIONS, "the new tokens', whose dtype picks the kernel; not read")]
    k: Annotated[
        Tensor, Out("... heads dim", ACTIVATIONS + FP8, "their keys", aligned=16, may_overlap=("latent",))
    ]
    capacity: Annotated[int, Int("tokens that a row of the page table spans", least=0)]
    max_prefix_tokens: Annotated[int, Int("the bound that a report names", least=0)]
    covered: Annotated[int, Int("tokens that the caller will load: at least that bound")]
    prefix_lens: Annotated[Tensor, Out("batch", INT32, aligned=ELEMENT, may_overlap=("latent",))]

    groups = {"...": {"cu_seqlens_q": "tokens", "": "batch tokens"}}


class MlaAccumulate(Operation, name="mla_accumulate"):
    """Ends a round of a prefill over cached prefixes: joins `part`, the attention over the tokens that
    attngen_mla_load gave, into the rows of the sequences that have such tokens.

    `running` and `stats` start as the attention over the new tokens, and end as the whole result. Between two
    rounds of its own prefix, a row is in `wide` instead, if that is given.
    """

    part: Annotated[Tensor, In("tokens heads dim", ACTIVATIONS, "other rows may hold anything", aligned=16)]
    part_stats: Annotated[Tensor, In("tokens heads 2", FP32 + CPU_FP64, aligned=8)]
    latent: Annotated[Tensor, In((), ACTIVATIONS, "the loaded rows, whose dtype picks the kernel; not read")]
    prefix_lens: Annotated[Tensor, indices("batch")]
    cu_seqlens_q: Annotated[Tensor, indices("batch+1")]
    start: Annotated[int, Int("the round's first token", least=0)] = 0
    count: Annotated[int, Int("its number of tokens", least=0)]
    running: Annotated[Tensor, Out("tokens heads dim", like("part"), "also read", aligned=16)]
    stats: Annotated[Tensor, Out("tokens heads 2", like("part_stats"), "also read", aligned=8)]
    wide: Annotated[Tensor | None, Out("tokens heads dim", like("part_stats"), "also read", aligned=16)] = (
        None
    )
    out: Annotated[
        Tensor | None,
        Out(
            ("tokens heads dim", "batch ~length heads dim"),
            like("part"),
            "for the last round: gets every row, in place of running",
            aligned=16,
        ),
    ] = None
