"""The library's attention operation, which all four entry points share."""

from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from attngen._core.old_operation import Operation
from attngen._families.attention.mask import Mask
from attngen._families.attention.reference import attend, checks
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.sage_scales import SageScales
from attngen._families.attention.variant import BoundVariant, require_bound

# The values of attngen_layout.
SEPARATE_OR_PAGED, PACKED_QKV, CONTIGUOUS_Q_KV = range(3)

_SAGE_PARTS = ("q", "k", "v", "q_block", "k_block")
_RESULTS = ("out", "lse", "stats")
_WRITES = (*_RESULTS, "out_block_scales")
_MASK_PARTS = ("blocks", "block_tokens", "block_keys", "bits", "keys")


class Arguments(NamedTuple):
    """In the order of templates/binding/attention.cpp. A call may leave out all that have defaults."""

    q: Tensor  # all of qkv, if packed
    k: Tensor | None  # all of kv, if contiguous
    v: Tensor | None
    layout: int
    packed_kv_heads: int  # 0 if qkv has an axis of 3
    out: Tensor
    owns_out: bool  # attngen allocated it, so rows of no sequence must not keep what they held
    lse: Tensor | None
    stats: Tensor | None
    causal: bool
    scale: float | None
    window_left: int | None
    window_right: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    batch_invariant: bool
    page_table: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    chunk_size: int | None = None
    key_ranges: Tensor | None = None
    mask_blocks: Tensor | None = None
    mask_block_tokens: int | None = None
    mask_block_keys: int | None = None
    mask_bits: Tensor | None = None
    mask_keys: int | None = None
    bias: Tensor | None = None
    distance_bias: Tensor | None = None
    k_block_scales: Tensor | None = None
    v_block_scales: Tensor | None = None
    out_scale: Tensor | None = None
    out_block_scales: Tensor | None = None
    tree_mask: Tensor | None = None
    cache_indirection: Tensor | None = None
    kept_tokens: int | None = None
    ring_size: int | None = None
    key_blocks: Tensor | None = None
    query_key_blocks: Tensor | None = None
    key_block_size: int | None = None


class Precision(NamedTuple):
    """What an approximate call has in between the common arguments and the rare ones."""

    q_scale: Tensor | None
    sage_q: Tensor | None
    sage_k: Tensor | None
    sage_v: Tensor | None
    sage_q_block: int | None
    sage_k_block: int | None
    fast_fp8: bool
    skip_prefill_factor: float | None
    skip_decode_factor: float | None
    skip_counts: Tensor | None


_NO_RARE = tuple(Arguments._field_defaults.values())
_COMMON_COUNT = len(Arguments._fields) - len(_NO_RARE)
_VARIANT_FIELDS = {"variant": str, "arrays": list[Tensor], "ints": list[int], "floats": list[float]}


def _problem(arguments: Arguments) -> Problem:
    fields = arguments._asdict()
    if "variant" in fields:
        fields["variant"] = BoundVariant(*(fields.pop(name) for name in _VARIANT_FIELDS))
    del fields["owns_out"]
    layout, kv_heads = fields.pop("layout"), fields.pop("packed_kv_heads")
    if layout == PACKED_QKV:
        qkv = arguments.q
        parts = qkv.tensor_split([-2 * kv_heads, -kv_heads], -2) if kv_heads else qkv.unbind(-3)
        fields["q"], fields["k"], fields["v"] = parts
    elif layout == CONTIGUOUS_Q_KV:
        fields["k"], fields["v"] = fields["k"].unbind(-3)
    asked = [mode for mode in ("lse", "stats") if fields.pop(mode) is not None]
    window = fields.pop("window_left"), fields.pop("window_right")
    blocks, tokens, keys, bits, key_count = (fields.pop(f"mask_{part}") for part in _MASK_PARTS)
    mask = None if blocks is None else Mask(blocks, (tokens, keys), bits, key_count)
    if "q_scale" in fields:
        q, k, v, q_block, k_block = (fields.pop(f"sage_{part}") for part in _SAGE_PARTS)
        if q is not None or k is not None or v is not None:
            fields["sage"] = SageScales(q, k, v, (q_block or 1, k_block or 1))
        fields["skip_softmax"] = fields.pop("skip_prefill_factor"), fields.pop("skip_decode_factor")
    return Problem(**fields, window=window, mask=mask, return_softmax=asked[0] if asked else None)


def _on_cpu(arguments: Arguments) -> None:
    problem = _problem(arguments)
    checks.check_like_the_library(problem)
    result = attend.run(problem, clears_unused_rows=arguments.owns_out)
    for softmax in (arguments.lse, arguments.stats):
        if softmax is not None:
            softmax.copy_(result[1])


def _define(*, approximate: bool, with_variant: bool) -> Operation[Any]:
    """Each argument costs time, and lists more so. Hence calls with more of them are operations apart."""
    fields = list(get_type_hints(Arguments).items())
    writes = list(_WRITES)
    function = "approximate_attention" if approximate else "attention"
    if approximate:
        fields[_COMMON_COUNT:_COMMON_COUNT] = get_type_hints(Precision).items()
        writes.append("skip_counts")
    if with_variant:
        fields += _VARIANT_FIELDS.items()
    arguments: Any = NamedTuple("Arguments", fields)  # type: ignore[misc]
    if not with_variant:
        arguments.__new__.__defaults__ = _NO_RARE
    name = f"{function}_variant" if with_variant else function
    return Operation(name, arguments, function=function, writes=writes, allocated=_RESULTS, on_cpu=_on_cpu)


ATTENTION = Operation("attention", Arguments, writes=_WRITES, allocated=_RESULTS, on_cpu=_on_cpu)
_WITH_VARIANT = _define(approximate=False, with_variant=True)
_APPROXIMATE = _define(approximate=True, with_variant=False)
_APPROXIMATE_WITH_VARIANT = _define(approximate=True, with_variant=True)


def run_extended(
    values: tuple[Any, ...],
    precision: tuple[Any, ...],
    variant: BoundVariant | None,
    workspace: Tensor | None,
    backend: str | None,
) -> None:
    """Runs a call that has a variant, or the values of a `Precision`, or both."""
    common, rare = values[:_COMMON_COUNT], values[_COMMON_COUNT:]
    if variant is None:
        _APPROXIMATE.run(common + precision + rare, workspace, backend)
        return
    bound = require_bound(variant)
    own = bound._text, bound._arrays, bound._ints, bound._floats
    operation = _APPROXIMATE_WITH_VARIANT if precision else _WITH_VARIANT
    operation.run(common + precision + (rare or _NO_RARE) + own, workspace, backend)
