"""Multi-head latent attention: every head attends the same rows of a cache.

A row is `latent_dim` channels, which are both key and value, and then `rope_dim` channels that are key only.
`width` is their sum.
"""

from dataclasses import replace
from typing import Annotated

from attngen_families.axes import Axis, Variant, flag
from attngen_families.cards import shared_limit
from attngen_families.common import ALL_SMS, DTYPE, KV_DTYPE, number
from attngen_families.dtypes import ACTIVATIONS, CPU_FP64, FP8, FP32, INDEX, INT32, UINT8, like
from attngen_families.family import Backend, Choices, Family, Rule, Tiles
from attngen_families.mla.mla_cache import ALIGNMENT, LAYOUT_RULES, ScalesAfterPage, ScalesAfterRow
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, POSITIVE, Flag, In, Int, Out, Real, Tensor, excludes, needs
from attngen_families.parameters import indices as int32s
from attngen_families.shapes import ONE_VALUE

_PACKED_RULE = "a packed cache has 512 FP8 channels and 64 of bf16"
_V4_RULE = "DeepSeek-V4's packed caches have 512 + 0 channels, rounded to bf16"
_V4 = ["packed_v4", "packed_v41"]
_CACHE_ALIASES = {alias: value for alias, value in KV_DTYPE.aliases.items() if value in ("same", "fp8")}
# With so many sparse queries for each team of blocks, none is worth splitting.
_DEALT_REQUESTS, _DEALING_CHOICES = 8, {"dealt_requests": (2, 8, 32)}
_FIELDS = ("key_stages", "dealt_requests")


def _hopper_resources(tuned: Tiles, fixed: Variant) -> Tiles:
    slab, stages = 64 * 128, tuned.get("key_stages", 3)
    stage = (number(fixed, "latent_dim") // 64 + 1) * slab  # the last slab holds RoPE channels, then weights
    notes = 1024 * -(-stages // 3)
    return {
        "rows": 64,
        "warp_channels": (number(fixed, "latent_dim") + 64) // 128 * 64,  # of the output
        "keys": 64,
        "key_stages": stages,
        "dealt_requests": tuned.get("dealt_requests", _DEALT_REQUESTS),
        "threads": 384,
        "shared_bytes": stages * stage + 5 * 2048 + notes,  # with the queries that no register holds
        "blocks_per_sm": 1,
        "uses_tma": fixed["kv_dtype"] == "same",
        "knows_packs": bool(fixed["shared_prefixes"]),
        "has_narrow": fixed["kv_dtype"] in ("packed", *_V4) and not fixed["shared_prefixes"],
    }


def _hopper_choices(_: Tiles, fixed: Variant) -> Choices:
    """Quantised keys are copied, widened and multiplied in successive steps, which takes three stages."""
    return {"key_stages": (2, 3, 4, 5) if fixed["kv_dtype"] == "same" else (3,), **_DEALING_CHOICES}


def _portable_resources(tuned: Tiles, fixed: Variant) -> Tiles:
    rows, keys = 32, 32
    stage = keys * 2 * (number(fixed, "latent_dim") + number(fixed, "rope_dim"))
    rest = 4 * rows * keys * 4 + 1024  # four warps' shares of each score, and bookkeeping
    stages = tuned.get("key_stages", min((shared_limit(number(fixed, "sm")) - rest) // stage, 4))
    return {
        "rows": rows,
        "warp_channels": number(fixed, "latent_dim") // 4,
        "keys": keys,
        "key_stages": stages,
        "dealt_requests": tuned.get("dealt_requests", _DEALT_REQUESTS),
        "threads": 256,
        "shared_bytes": stages * stage + rest,
        "blocks_per_sm": 1,
        "knows_packs": bool(fixed["shared_prefixes"]),
        "has_narrow": False,
    }


FAMILY = Family(
    name="mla",
    template="mla/kernel.cu.j2",
    needs=("mla_schedule",),
    tile_struct={
        "rows": "int",
        "warp_channels": "int",
        "dealt_requests": "int",
        "uses_tma": "bool",
        "knows_packs": "bool",
        "has_narrow": "bool",
    },
    axes=(
        DTYPE,
        replace(KV_DTYPE, values=("same", "fp8", "packed", *_V4), aliases=_CACHE_ALIASES),
        Axis("latent_dim", (256, 448, 512), default=(512,), compiled=True, label="latent{value}"),
        Axis("rope_dim", (0, 64), default=(64,), compiled=True, label="rope{value}"),
        flag("shared_prefixes", rare=True, compiled=True),
    ),
    rules=(
        Rule(
            "only a latent_dim of 512 goes without RoPE channels", {"latent_dim": [256, 448], "rope_dim": [0]}
        ),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "latent_dim": [256, 448]}),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "rope_dim": [0]}),
        Rule(_PACKED_RULE, {"kv_dtype": ["packed"], "dtype": ["fp16"]}),
        Rule(_V4_RULE, {"kv_dtype": _V4, "rope_dim": [64]}),
        Rule(_V4_RULE, {"kv_dtype": _V4, "dtype": ["fp16"]}),
        Rule("DeepSeek-V4's attention is sparse", {"kv_dtype": _V4, "shared_prefixes": [True]}),
    ),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            derive=_hopper_resources,
            tile_fields=_FIELDS,
            tile_choices=_hopper_choices,
        ),
        Backend(
            "portable",
            sms=ALL_SMS,
            derive=_portable_resources,
            tile_fields=_FIELDS,
            tile_choices=lambda *_: {"key_stages": (2, 3, 4, 5), **_DEALING_CHOICES},
        ),
    ),
)

_POOL = ("~pages ~page_size 1 ~row", "~slots 1 ~row")


class Mla(Operation, name="mla"):
    """A dense call has page_table and kv_lens, and attends all of a request's keys.

    In a sparse call, each query attends the slots that it lists in `indices`: page * page_size + offset. One
    that is outside the cache, such as -1, is skipped. Only here may a cache be flat, [slots, 1, row]. In
    place of a list, a query may have a range of the rows that its sequence's pages hold.

    A cache's row has `width` channels, or `latent_dim` with cache_rope. Or it is packed, as 656 uint8: 512
    FP8, a float32 scale for each 128 of them, and 64 bf16. Without RoPE channels that is 584, 528 or 288
    uint8, as in attngen_mla_append. The last two may share a call.

    Ragged rows that belong to no request are left unwritten, unless clears_out or clears_softmax is set.
    """

    q: Annotated[Tensor, In("... heads width", ACTIVATIONS, "with q_rope, the latent alone", aligned=16)]
    q_rope: Annotated[Tensor | None, In("... heads ~rope_dim", like("q"), aligned=16)] = None
    cache: Annotated[Tensor, In(_POOL, like("q") + FP8 + UINT8, ALIGNMENT)]
    cache_rope: Annotated[
        Tensor | None, In((), like("cache"), "shaped as cache, with rows of rope_dim", aligned=16)
    ] = None
    out: Annotated[Tensor, Out("... heads latent_dim", like("q"), "decides latent_dim", aligned=16)]
    lse: Annotated[Tensor | None, Out("... heads", FP32)] = None
    stats: Annotated[
        Tensor | None, Out("... heads 2", FP32, "the row maximum and the sum", aligned=ELEMENT)
    ] = None

    scale: Annotated[float, Real(least=POSITIVE)]
    cache_scale: Annotated[Tensor | None, In(ONE_VALUE, FP32, "for FP8: real = stored * scale")] = None
    sinks: Annotated[Tensor | None, In("heads", FP32 + CPU_FP64)] = None
    softmax_omits_sinks: Annotated[bool, Flag("lse and stats count the keys alone")] = False

    page_table: Annotated[Tensor | None, int32s("batch pages")] = None
    kv_lens: Annotated[Tensor | None, int32s("batch", "the number of keys, new tokens included")] = None
    causal: Annotated[bool, Flag()] = False
    schedule: Annotated[
        Tensor | None, int32s("batch+1", "from attngen_mla_schedule; without it, the call makes its own")
    ] = None
    cu_seqlens_q: Annotated[Tensor | None, int32s("batch+1")] = None
    max_seqlen_q: Annotated[int | None, Int("for ragged queries; a longer request is a bad value")] = None

    indices: Annotated[Tensor | None, int32s("... ~n")] = None
    counts: Annotated[Tensor | None, In("...", INT32, "how many leading indices count")] = None
    extra_cache: Annotated[
        Tensor | None, In(_POOL, like("cache"), "a second pool, which joins the same softmax")
    ] = None
    extra_indices: Annotated[Tensor | None, int32s("... ~n")] = None
    extra_counts: Annotated[Tensor | None, In("...", INT32)] = None

    clears_out: Annotated[bool, Flag("rows of no request get zeros")] = False
    clears_softmax: Annotated[bool, Flag("they get the lse or stats of a query that sees no key")] = False
    softcap: Annotated[
        float | None, Real("a scaled score s becomes softcap * tanh(s / softcap)", least=0)
    ] = None
    max_scores: Annotated[Tensor | None, Out("... heads", FP32, "the row maximum, as in stats")] = None
    flips_empty_lse: Annotated[bool, Flag("an lse of -inf is written as +inf")] = False
    shared_prefixes: Annotated[
        Tensor | None, int32s("batch 2", "from attngen_find_shared_prefixes; a wrong one only costs time")
    ] = None
    batch_invariant: Annotated[bool, Flag("a query's bits do not depend on the rest of the batch")] = False

    ranges: Annotated[Tensor | None, int32s("... 2", "a start and an end", label="the ranges' bounds")] = None
    range_table: Annotated[Tensor | None, int32s("~sequences ~pages", label="the ranges' page_table")] = None
    extra_ranges: Annotated[Tensor | None, int32s("... 2", label="the extra ranges' bounds")] = None
    extra_range_table: Annotated[
        Tensor | None, int32s("~sequences ~pages", label="the extra ranges' page_table")
    ] = None
    longest_range: Annotated[int | None, Int("a longer one is a bad value", least=0, label="longest")] = None
    extra_longest_range: Annotated[int | None, Int(least=0, label="the extra ranges' longest")] = None
    sequences: Annotated[
        Tensor | None, In("...", INT32, "each query's row of the range tables; by default its batch index")
    ] = None
    inverse_cos: Annotated[
        Tensor | None,
        In(
            "positions frequencies",
            FP32,
            "turns out's last pairs of channels back",
            label="inverse_rope's cos",
        ),
    ] = None
    inverse_sin: Annotated[Tensor | None, In("positions frequencies", FP32, label="inverse_rope's sin")] = (
        None
    )
    positions: Annotated[Tensor | None, In("...", INDEX, "the queries' rows of those tables")] = None
    scales_after_row: ScalesAfterRow = False
    scales_after_page: ScalesAfterPage = False
    holes_are_nan: Annotated[
        bool, Flag("an index within the counts that is outside the cache makes its query NaN, unreported")
    ] = False

    groups = {
        "...": {
            "cu_seqlens_q": "tokens",
            "indices": "batch? tokens",
            "ranges": "batch? tokens",
            "": "batch tokens",
        }
    }
    checked_first = ("q", "cu_seqlens_q")
    rules = (
        *excludes("lse", "stats"),
        *needs("max_scores flips_empty_lse", "lse"),
        *excludes("page_table kv_lens schedule shared_prefixes cu_seqlens_q", "indices", "ranges"),
        *excludes("causal", "indices", "ranges", why="list only the keys that a query may see"),
        *needs("q", "page_table", "indices", "ranges", what="page_table and kv_lens, or else indices"),
        *needs("page_table", "kv_lens"),
        *needs("max_seqlen_q", "cu_seqlens_q"),
        *needs("counts", "indices"),
        *needs("holes_are_nan", "indices", "extra_indices", what="indices"),
        *needs("extra_indices extra_ranges batch_invariant inverse_cos", "indices", "ranges", what="indices"),
        *needs("extra_cache", "extra_indices", "extra_ranges", what="extra_indices"),
        *needs("extra_counts", "extra_indices"),
        *needs("extra_indices extra_ranges", "extra_cache"),
        *excludes("ranges", "indices"),
        *excludes("extra_ranges", "extra_indices"),
        *needs("ranges", "range_table"),
        *needs("range_table longest_range", "ranges"),
        *needs("extra_ranges", "extra_range_table"),
        *needs("extra_range_table extra_longest_range", "extra_ranges"),
        *needs("sequences", "ranges", "extra_ranges", what="ranges"),
        *needs("inverse_cos", "inverse_sin"),
        *needs("inverse_cos", "positions"),
        *needs("inverse_sin positions", "inverse_cos", what="inverse_rope"),
        *LAYOUT_RULES,
        *excludes("extra_cache", "cache_rope"),
    )


class MlaSchedule(Operation, name="mla_schedule"):
    """Lays the requests end to end, so that attngen_mla can share their keys among the multiprocessors.

    It depends on the lengths alone, so one schedule serves every layer of a step. One that was made for other
    lengths, or that holds anything else, costs time but gives the right result.
    """

    kv_lens: Annotated[Tensor, int32s("batch")]
    schedule: Annotated[Tensor, Out("batch+1", INT32, aligned=ELEMENT, label="out")]
