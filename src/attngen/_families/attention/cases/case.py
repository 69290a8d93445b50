"""Describes an attention call in plain values."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "nvfp4": torch.uint8,
}
# Head sizes are multiples of these.
CHANNEL_STEPS = {"same": 8, "fp8": 16, "e5m2": 16, "int8": 16, "nvfp4": 32}
PAGED = "q_paged_kv"
PACKED = "packed_qkv"

# K and V apart, token-major or head-major; [pages, 2, page, heads, dim]; [pages, heads, page, 2 * dim].
CACHE_LAYOUTS = ("token_major", "head_major", "stacked", "halves")


@dataclass(frozen=True, repr=False)
class Case:
    """Its repr is Python that makes the same case, so a failure can be run again from its log."""

    lengths: tuple[tuple[int, int], ...]  # the queries and keys of each sequence
    repeat: int = 1  # the batch is `lengths` this many times over
    layout: str = "separate_q_k_v"
    dtype: str = "bf16"
    kv_dtype: str = "same"
    out_dtype: str = "same"
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    dim_v: int | None = None

    ragged_q: bool = False
    ragged_kv: bool = False
    padded: bool = False  # unused tokens lie around the sequences
    strided: bool = False  # unused channels follow every head
    bounded: bool = True  # ragged queries come with max_seqlen_q
    page_size: int = 16
    spare_pages: int = 0  # further columns of the page table, as a server has for its longest request
    cache_layout: str = "token_major"
    filler: float = math.nan  # what unused memory holds
    unused_page: int = -1  # what unused entries of the page table hold

    causal: bool = True
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # slopes by "head" or by "sequence" and head
    sinks: bool = False
    token_sinks: bool = False
    dropout: float | None = None
    cache_scales: str | None = None  # "one", or by "head" or by "sequence" and head
    tree_words: int = 0
    beams: int = 0
    shared_keys: tuple[
        int, ...
    ] = ()  # as `lengths`: sequences with one number have those first keys in common
    kept_tokens: int = 0
    ring_slack: int | None = None  # makes the cache a ring, with this many slots more than it needs

    chunk_size: int | None = None
    key_ranges: str | None = None  # image "spans", or "scattered"
    mask: str | None = None  # "blocks" alone, with "bits", or packed from a "bool" tensor
    mask_block: tuple[int, int] = (16, 16)
    mask_axes: str = "bhq"  # those of batch, heads and queries that are not broadcast
    bits_axes: str = "bhq"
    bias: str | None = None  # its dtype: "same" or "fp32"
    bias_axes: str = "bhq"
    aligned_bias: bool = False  # its rows start at multiples of 16 bytes
    bias_extent: int | None = None  # makes it one by query and distance
    far_edges: bool = False  # the mask and the bias go on after the longest sequence has ended
    distance_reach: int | None = None
    key_lists: str | None = None  # one for each "sequence" or each "query"
    key_block_size: int = 16
    lists_by_head: bool = True

    q_scales: str | None = None  # as `cache_scales`, which with 8-bit queries need no cache
    q_scales_by_kv_head: bool = False
    sage: str = ""  # those of "qkv" that have fine scales; "V" for each sequence
    sage_block: tuple[int, int] = (64, 64)
    fast_fp8: bool = False
    skip_softmax: tuple[float, float] | None = None  # also makes long runs of keys negligible

    variant: str | None = None  # one of the library's own, with random arguments
    return_softmax: str | None = None
    batch_invariant: bool = False
    backend: str | None = None
    seed: int = 0

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    @property
    def is_8_bit(self) -> bool:
        return self.dtype in ("fp8", "int8")

    @property
    def batch(self) -> int:
        return len(self.lengths) * self.repeat

    @property
    def longest_query(self) -> int:
        return max(queries for queries, _ in self.lengths)

    @property
    def longest_keys(self) -> int:
        return max(keys for _, keys in self.lengths)

    def length_columns(self) -> torch.Tensor:
        """[2, batch]: every sequence's queries, and its keys."""
        return torch.tensor(self.lengths).repeat(self.repeat, 1).T

    @property
    def ring_size(self) -> int | None:
        if self.ring_slack is None or self.window is None:
            return None
        return self.kept_tokens + (self.window[0] or 0) + self.longest_query + self.ring_slack

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        given = (f"{field.name}={value!r}" for field, value in values if repr(value) != repr(field.default))
        return f"Case({', '.join(given)})"
