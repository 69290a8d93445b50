"""Normalises, rotates, quantises and caches new tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.cache.reference import append_kv as reference
from attngen._families.cache.reference.rotation import with_rope_unpacked
from attngen_families.cache.append_kv import AppendKv

APPEND_KV = Operator(AppendKv, on_cpu=reference.write)


def _append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    given = {
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        **options,
    }
    APPEND_KV.run(with_rope_unpacked(given))
    return given.get("q") if (q_out := given.get("q_out")) is None else q_out


@implemented_by(_append_kv)
def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    q: Tensor | None = None,
    q_out: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    positions: Tensor | None = None,
    mrope_sections: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    norm_eps: float | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_v: bool = False,
) -> Tensor | None:
    """Writes new keys and values into a paged cache, in its format, with any norm and RoPE on the way.

    Of a sequence's Lq new tokens, token i becomes number `kv_lens` - Lq + i, so the same lengths and options
    serve the `paged_attention` that follows. A token whose number is negative is skipped. A token with a bad
    length, page, slot, position or scale is reported and not written, and its queries become NaN.

    Args:
        k: float16 or bfloat16 `[batch, tokens, kv_heads, dim]`, or `[tokens, kv_heads, dim]` with
            `cu_seqlens_q` or `slot_mapping`. It is only read.
        v: As `k`, with a head size of its own.
        k_cache: `[pages, page_size, kv_heads, dim]` in k's dtype, float8_e4m3fn, float8_e5m2 or int8; or
            NVFP4, as uint8 or float4_e2m1fn_x2 with a last axis of dim / 2.
        v_cache: As `k_cache`.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        slot_mapping: In place of those two, int32 or int64 page * page_size + offset for each token, or -1 to
            skip it.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged tokens. Rows outside them are padding.
        q_lens: int32 `[batch]`. How many leading tokens of each sequence are real; the others are padding.
        kv_starts: int32 `[batch]`. Each sequence's first slot.
        kept_tokens: How many first tokens a ring never overwrites.
        ring_size: Bounds each sequence to this many slots.
        k_scale: float32: one value, `[kv_heads]` or `[batch, kv_heads]`. The cache stores k / k_scale. An
            int8 cache needs it.
        v_scale: Likewise.
        k_block_scales: For NVFP4, float8_e4m3fn or uint8 `[pages, page_size, kv_heads, dim / 16]`, to fill.
        v_block_scales: Likewise.
        q: Queries to normalise or rotate, shaped as `k` with heads of their own. They change in place, unless
            there is a `q_out`.
        q_out: Where to write the new queries. Rows of padding are left unwritten.
        rope: Tables `(cos, sin)` in float32 or k's dtype, each `[positions, rotary_dim / 2]`, such as those
            of `attngen.rope`. The first rotary_dim channels rotate.
        rope_interleaved: Pairs neighbouring channels (GPT-J), rather than the two halves (NeoX).
        positions: An int32 or int64 position for each token, in place of its number. With `mrope_sections`,
            three such along a first axis: time, height and width.
        mrope_sections: How many frequencies take each of the three positions.
        mrope_interleaved: The three take turns (Qwen3-VL), rather than a run of frequencies each (Qwen2-VL).
        norm_eps: Before RoPE, each head x of `q` and `k` becomes x / sqrt(mean(x²) + norm_eps).
        q_norm_weight: `[dim]`, float32 or in k's dtype. It multiplies each normalised head of `q`, in its own
            dtype. For Gemma 3's form, pass `weight.float() + 1`.
        k_norm_weight: Likewise.
        norm_v: `v` gets the norm too, with no weight (Gemma 4).

    Returns:
        The new queries, or None without `q`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
