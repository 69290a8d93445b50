"""What a layer is configured with, and what follows from that alone."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect, refuse_fields, require_count, require_type
from attngen._core.formats import FP8, NVFP4_BLOCK, is_nvfp4, is_quantized
from attngen._families.attention.options import Backend, Window, window_sides
from attngen._families.attention.variant import BoundVariant
from attngen._families.cache.reference.rotation import unpack_rope
from attngen._families.mla.reference.rows import PACKED_BYTES, PACKED_LATENT, PACKED_ROPE
from attngen._families.mla.reference.v4_rows import MIXED_BYTES
from attngen._layer.block_choice import BlockIndexer
from attngen._layer.compression import Compressor, RowIndexer

_NEED_POSITIONS = ("window", "chunk_size", "alibi_slopes", "kept_tokens", "ring_size")
_BY_POSITION = (*_NEED_POSITIONS, "distance_bias")
NEED_ALL_KEYS = (*_BY_POSITION, "variant")
NORM_OPTIONS = ("norm_eps", "q_norm_weight", "k_norm_weight", "norm_v")
_NOT_FOR_LATENT = (
    *NEED_ALL_KEYS,
    *NORM_OPTIONS,
    *("cross", "softcap", "mrope_sections", "mrope_interleaved", "v_scale"),
    *("skip_softmax", "out_dtype", "out_scale", "batch_invariant", "compressor", "indexer"),
)
_NOT_FOR_SHARING = (*NEED_ALL_KEYS, "skip_softmax", "indexer")
_PASSED_ON = (
    *NEED_ALL_KEYS,
    "scale",
    "softcap",
    "sinks",
    "k_scale",
    "v_scale",
    "out_scale",
    "skip_softmax",
    "backend",
)
_FOR_SHARED_KV = (
    *("heads", "head_dim", "kv_heads", "index", "dtype", "kv_dtype", "norm_eps", "k_norm_weight"),
    *(
        "rope",
        "rope_interleaved",
        "causal",
        "scale",
        "window",
        "softcap",
        "sinks",
        "batch_invariant",
        "backend",
    ),
    *("shared_kv", "compressor", "indexer"),
)
_PACKED_SHARED_KV = 512
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    heads: int
    head_dim: int
    kv_heads: int | None = None
    v_dim: int | None = None
    index: int | None = None
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    out_dtype: torch.dtype | None = None
    out_scale: Tensor | None = None

    norm_eps: float | None = None
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None
    norm_v: bool = False

    rope: tuple[Tensor, Tensor] | None = None
    rope_interleaved: bool = False
    mrope_sections: Sequence[int] | None = None
    mrope_interleaved: bool = False

    causal: bool = True
    cross: bool = False
    scale: float | None = None
    window: Window | None = None
    chunk_size: int | None = None
    kept_tokens: int | None = None
    ring_size: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    distance_bias: Tensor | None = None
    variant: BoundVariant | None = None
    skip_softmax: float | tuple[float, float] | None = None

    latent_dim: int | None = None
    rope_dim: int | None = None
    up_projection: Tensor | None = None
    sparse: bool = False
    prefix_budget: int | None = None

    shared_kv: bool = False
    compressor: Compressor | None = None
    indexer: RowIndexer | BlockIndexer | None = None

    batch_invariant: bool = False
    backend: Backend | None = None

    def __post_init__(self) -> None:
        require_count("heads", self.heads)
        require_count("head_dim", self.head_dim)
        if self.index is not None:
            require_count("index", self.index, 0)
        for name in ("kv_heads", "v_dim", "latent_dim", "prefix_budget"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.dtype not in REAL:
            raise ValueError(f"dtype must be a floating-point type such as torch.bfloat16, got {self.dtype}")
        if self._cache_dtype != self.dtype and not is_quantized(self._cache_dtype):
            raise ValueError(
                f"kv_dtype must be dtype, float8_e4m3fn, float8_e5m2, int8 or uint8, got {self.kv_dtype}"
            )
        if self.rope is None:
            refuse_fields("needs rope", self, "rope_interleaved", "mrope_sections", "mrope_interleaved")
        else:
            unpack_rope(self.rope)
        if self.shared_kv:
            self._check_shared_kv()
        elif self.latent_dim is None:
            self._check_heads()
        else:
            self._check_latent(self.latent_dim)
        # None has an axis of sequences, as a layer outlives any batch.
        for name in ("q_scale", "k_scale", "v_scale"):
            expect(name, getattr(self, name), (torch.float32,), (), (1,), (self._kv_heads,))
        for name in ("alibi_slopes", "sinks"):
            expect(name, getattr(self, name), (torch.float32, torch.float64), (self.heads,))

    @property
    def qkv_widths(self) -> tuple[int, ...]:
        """The columns of the fused input: of q, k and v; of q, the latent and k_pe; or of q alone.

        With `shared_kv` they are those of q and kv. A compressor adds its values and gates, and a
        `RowIndexer` its own, its queries and its weights. A `BlockIndexer` adds its queries and its key.
        """
        q = self.heads * self.head_dim
        if self.latent_dim is not None:
            return q, self.latent_dim, self._rope_dim
        indexer = self.indexer
        if self.shared_kv:
            pooled = [width // 2 for width in self._state_widths for _ in ("values", "gates")]
            scoring = (
                (indexer.heads * indexer.head_dim, indexer.heads) if isinstance(indexer, RowIndexer) else ()
            )
            return q, self.head_dim, *pooled, *scoring
        index = () if indexer is None else (self._kv_heads * indexer.head_dim, indexer.head_dim)
        return (
            (q,) if self.cross else (q, self._kv_heads * self.head_dim, self._kv_heads * self._v_dim, *index)
        )

    @property
    def _state_widths(self) -> list[int]:
        """Of a token's values and gates together, for the compressed rows and for any index keys."""
        if self.compressor is None:
            return []
        dims = [self.head_dim] if self.indexer is None else [self.head_dim, self.indexer.head_dim]
        return [2 * (1 + self.compressor.overlap) * dim for dim in dims]

    @property
    def _state_slots(self) -> int:
        assert self.compressor is not None
        return (1 + self.compressor.overlap) * self.compressor.ratio + self.compressor.rewind

    @property
    def _index_row(self) -> tuple[int, torch.dtype]:
        """An index key's elements in a pool, and their type."""
        assert self.indexer is not None
        dim = self.indexer.head_dim
        return (dim + _INDEX_SCALE_BYTES, torch.uint8) if self.shared_kv else (dim, self.dtype)

    @property
    def _window_size(self) -> int:
        """With the token's own key, or 0 for none."""
        reach = None if self.window is None else window_sides(self.window)[0]
        return 0 if reach is None else reach + 1

    @property
    def _attention_options(self) -> dict[str, Any]:
        """Those that are given, and that `paged_attention` takes as they are."""
        return {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}

    @property
    def _weights(self) -> tuple[Tensor | None, ...]:
        """What a model may have learned."""
        own = self.up_projection, self.sinks, self.distance_bias, self.q_norm_weight, self.k_norm_weight
        return *own, *(x for x in self.compressor or () if isinstance(x, Tensor))

    @property
    def _changes_queries(self) -> bool:
        return self.rope is not None or self.norm_eps is not None

    @property
    def _may_share_prefixes(self) -> bool:
        is_plain = all(getattr(self, name) is None for name in _NOT_FOR_SHARING)
        return is_plain and not self.batch_invariant and not self.sparse

    @property
    def _kv_heads(self) -> int:
        return self.kv_heads or (1 if self.latent_dim or self.shared_kv else self.heads)

    @property
    def _v_dim(self) -> int:
        if self.latent_dim is None:
            return self.v_dim or self.head_dim
        return self.v_dim or (
            self.latent_dim if self.up_projection is None else self.head_dim - self._rope_dim
        )

    @property
    def _rope_dim(self) -> int:
        if self.rope_dim is not None:
            return self.rope_dim
        return 0 if self.rope is None else 2 * self.rope[0].shape[-1]

    @property
    def _expands_prompts(self) -> bool:
        return self.up_projection is not None and not self.sparse and self.sinks is None

    @property
    def _cache_dtype(self) -> torch.dtype:
        return self.kv_dtype or self.dtype

    @property
    def _has_block_scales(self) -> bool:
        return self.latent_dim is None and not self.shared_kv and is_nvfp4(self._cache_dtype)

    @property
    def _stored_row(self) -> tuple[int, int, int]:
        """A token's part of a pool: how many caches, their heads, and their elements a head."""
        is_packed = self._cache_dtype == torch.uint8
        if self.shared_kv:
            return 1, 1, MIXED_BYTES if is_packed else self.head_dim
        if self.latent_dim is not None:
            return 1, 1, PACKED_BYTES if is_packed else self.latent_dim + self._rope_dim
        dim = max(self.head_dim, self._v_dim)
        return 2, self._kv_heads, dim // 2 if self._has_block_scales else dim

    def _check_heads(self) -> None:
        refuse_fields("needs latent_dim", self, "rope_dim", "up_projection", "sparse", "prefix_budget")
        refuse_fields("needs shared_kv", self, "compressor")
        if self.indexer is not None:
            self._check_indexer(BlockIndexer, "block_size")
            refuse_fields("excludes indexer", self, "cross", "mrope_sections", "kept_tokens", "ring_size")
        if self.heads % self._kv_heads:
            raise ValueError(f"kv_heads must divide heads, {self.heads}, got {self.kv_heads}")
        if self.cross:
            refuse_fields("excludes cross", self, "rope", *NORM_OPTIONS, *_BY_POSITION)
        if self.norm_eps is None:
            refuse_fields("needs norm_eps", self, *NORM_OPTIONS)
        for name in ("q_norm_weight", "k_norm_weight"):
            expect(name, getattr(self, name), (torch.float32, self.dtype), (self.head_dim,))
        if self.q_scale is not None and self._cache_dtype != FP8:
            raise ValueError(f"q_scale needs a kv_dtype of {FP8}, got {self._cache_dtype}")
        if self._has_block_scales and (self.head_dim % NVFP4_BLOCK or self._v_dim % NVFP4_BLOCK):
            raise ValueError(f"head_dim and v_dim must be multiples of {NVFP4_BLOCK} for an NVFP4 cache")

    def _check_shared_kv(self) -> None:
        others = [field.name for field in fields(Settings) if field.name not in _FOR_SHARED_KV]
        refuse_fields("excludes shared_kv", self, *others)
        self._require_norm_and_rope("shared_kv")
        if not self.rope_interleaved or not self._window_size or self._kv_heads != 1:
            raise ValueError("shared_kv needs rope_interleaved, a window and one KV head")
        is_packed = (self._cache_dtype, self.head_dim) == (torch.uint8, _PACKED_SHARED_KV)
        if self._cache_dtype != self.dtype and not is_packed:
            raise ValueError(
                f"kv_dtype must be dtype with shared_kv, or uint8 for a head_dim of 512, got {self.kv_dtype}"
            )
        expect("k_norm_weight", self.k_norm_weight, (torch.float32, self.dtype), (self.head_dim,))
        if self.compressor is None:
            refuse_fields("needs a compressor with shared_kv", self, "indexer")
            return
        require_type("compressor", self.compressor, Compressor)
        require_count("the compressor's ratio", self.compressor.ratio)
        require_count("the compressor's rewind", self.compressor.rewind, 0)
        if self.indexer is not None:
            self._check_indexer(RowIndexer, "heads")

    def _check_indexer(self, kind: type, own_count: str) -> None:
        require_type("indexer", self.indexer, kind)
        for name in ("head_dim", "topk", own_count):
            require_count(f"the indexer's {name}", getattr(self.indexer, name))
        self._require_norm_and_rope("indexer")

    def _require_norm_and_rope(self, name: str) -> None:
        if self.norm_eps is None or self.rope is None or not self.causal:
            raise ValueError(f"{name} needs norm_eps, rope and causal")

    def _check_latent(self, latent_dim: int) -> None:
        refuse_fields("excludes latent_dim", self, *_NOT_FOR_LATENT)
        rope_dim = self._rope_dim
        require_count("rope_dim", rope_dim, 0)
        if self.rope is not None and rope_dim != 2 * self.rope[0].shape[-1]:
            raise ValueError(
                f"rope_dim is {rope_dim}, but rope rotates {2 * self.rope[0].shape[-1]} channels"
            )
        if self._kv_heads != 1:
            raise ValueError(f"kv_heads must be 1 with latent_dim, got {self.kv_heads}")
        if not self.causal:
            raise ValueError("causal must be True with latent_dim")
        if self._cache_dtype not in (self.dtype, FP8, torch.uint8):
            raise ValueError(f"kv_dtype must be dtype, {FP8} or uint8 with latent_dim, got {self.kv_dtype}")
        if self._cache_dtype == torch.uint8 and (latent_dim, rope_dim) != (PACKED_LATENT, PACKED_ROPE):
            raise ValueError(f"a kv_dtype of uint8 needs rows of 512 + 64, got {latent_dim} + {rope_dim}")
        if not self._expands_prompts:
            refuse_fields(
                "needs up_projection, and excludes sparse and sinks", self, "q_scale", "prefix_budget"
            )
        if self.up_projection is not None:
            if self.head_dim <= rope_dim:
                raise ValueError(f"head_dim must exceed rope_dim, {rope_dim}, got {self.head_dim}")
            rows = self.heads * (self.head_dim - rope_dim + self._v_dim)
            expect("up_projection", self.up_projection, (self.dtype,), (rows, latent_dim))
        elif (self.head_dim, self._v_dim) != (latent_dim + rope_dim, latent_dim):
            raise ValueError(
                f"without up_projection, head_dim must be {latent_dim + rope_dim} and v_dim {latent_dim}, "
                f"got {self.head_dim} and {self._v_dim}"
            )
        elif self.scale is None:
            raise ValueError("without up_projection, scale is needed: absorbed heads do not show it")
