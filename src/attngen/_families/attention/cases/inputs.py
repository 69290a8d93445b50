"""Makes the random inputs of a case. Whatever a call must not read holds the case's filler."""

import math
from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import FP8, NVFP4_BLOCK, quantize
from attngen._core.page_map import as_bytes
from attngen._core.verifying.memory import filled
from attngen._families.attention.cases.case import DTYPES, PACKED, PAGED, Case
from attngen._families.attention.cases.key_choice import KeyChoice
from attngen._families.attention.cases.patterns import Patterns
from attngen._families.attention.cases.placement import Placement, place_keys, place_queries
from attngen._families.attention.cases.precision import sage_scales
from attngen._families.attention.cases.variants import random_variant

_QUERY_SPREAD = 1.5  # peaks the softmax enough that one wrong key shows
_SPARE_BYTES = 16
_TYPICAL_SCALES = {"same": 0.5, "fp8": 1 / 64, "e5m2": 1 / 4096, "int8": 1 / 32, "nvfp4": 1 / 8}
_TYPICAL_OUT_SCALE = 0.011
_FAINT_RUN = 600  # keys, which hold a whole tile of any kernel
_FAINT_SCORE = -20.0


class Inputs:
    """q, k and v, the tensor that they are views of (if any), and the options as the reference names them."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._device = case, device
        self._host_random = torch.Generator().manual_seed(case.seed)
        self._random = torch.Generator(device).manual_seed(case.seed + 1)
        self._dim_v = case.dim_v or case.dim
        queries = place_queries(case)
        choice = KeyChoice(case, queries.shape, queries.used, self._host_random)
        keys = place_keys(case, choice, self._host_random)
        indices = queries.options | keys.options | choice.options
        self.options: dict[str, Any] = {
            name: self._uploaded(x.int().contiguous()) for name, x in indices.items()
        }
        self.fused: Tensor | None = None
        self.q, self.k, self.v = self._allocate(queries, keys)

        q = _QUERY_SPREAD * self._normal(queries, case.heads, case.dim)
        self._store("q", self.q, queries, q + 1 if case.skip_softmax else q)
        self._store("k", self.k, keys, self._keys(keys))
        self._store("v", self.v, keys, self._normal(keys, case.kv_heads, self._dim_v))
        if case.sage:
            self.options["sage"] = sage_scales(case, queries, keys, self._random)
        self.options |= {name: value for name, value in self._score_options().items() if value is not None}
        self.options |= Patterns(case, queries, device).options()

    def _uploaded(self, tensor: Tensor) -> Tensor:
        """With no wait, which is long on a card that other processes use."""
        return tensor.to(self._device, non_blocking=True)

    def _blank(self, dtype: torch.dtype, *shape: int) -> Tensor:
        spare = _SPARE_BYTES // dtype.itemsize if self._case.strided else 0
        return filled(shape, dtype, self._device, self._case.filler, spare)

    def _allocate(self, queries: Placement, keys: Placement) -> tuple[Tensor, ...]:
        case, dtype = self._case, DTYPES[self._case.dtype]
        if case.layout == PACKED:
            fused = self._blank(dtype, *keys.shape, case.heads + 2 * case.kv_heads, case.dim)
            self.fused = torch.unflatten(fused, -2, (3, -1)) if case.heads == case.kv_heads else fused
            return fused.tensor_split([case.heads, case.heads + case.kv_heads], dim=-2)
        q = self._blank(dtype, *queries.shape, case.heads, case.dim)
        if case.layout == "contiguous_q_kv":
            self.fused = self._blank(dtype, *keys.shape, 2, case.kv_heads, case.dim)
            return q, *self.fused.unbind(-3)
        if case.layout != PAGED:
            k = self._blank(dtype, *keys.shape, case.kv_heads, case.dim)
            return q, k, self._blank(FP8 if case.is_8_bit else dtype, *keys.shape, case.kv_heads, self._dim_v)
        if case.kv_dtype == "nvfp4":
            self.options["k_block_scales"], self.options["v_block_scales"] = self._caches(
                FP8, keys, NVFP4_BLOCK
            )
            return q, *self._caches(torch.uint8, keys, 2)
        return q, *self._caches(DTYPES.get(case.kv_dtype, dtype), keys, 1)

    def _caches(self, dtype: torch.dtype, keys: Placement, channels_per_element: int) -> tuple[Tensor, ...]:
        case, (pages, page_size) = self._case, keys.shape
        widths = case.dim // channels_per_element, self._dim_v // channels_per_element
        if case.cache_layout == "token_major":
            return tuple(self._blank(dtype, pages, page_size, case.kv_heads, width) for width in widths)
        if case.cache_layout == "head_major":
            return tuple(
                self._blank(dtype, pages, case.kv_heads, page_size, width).transpose(1, 2) for width in widths
            )
        if case.cache_layout == "stacked":
            pool = self._blank(dtype, pages, 2, page_size, case.kv_heads, max(widths))
            return tuple(pool[:, half, ..., :width] for half, width in enumerate(widths))
        pool = self._blank(dtype, pages, case.kv_heads, page_size, sum(widths)).transpose(1, 2)
        return pool.tensor_split(widths[:1], dim=-1)

    def _normal(self, placement: Placement, heads: int, dim: int) -> Tensor:
        return torch.randn(len(placement.used[0]), heads, dim, generator=self._random, device=self._device)

    def _uniform(self, by: str, heads: int) -> Tensor:
        shape = {"one": (1,), "head": (heads,), "sequence": (self._case.batch, heads)}[by]
        return torch.rand(shape, generator=self._random, device=self._device)

    def _keys(self, keys: Placement) -> Tensor:
        """For skip-softmax, every second run of them points away from the queries' mean."""
        case = self._case
        k = self._normal(keys, case.kv_heads, case.dim)
        if case.skip_softmax:
            is_faint = torch.arange(len(k), device=self._device) // _FAINT_RUN % 2
            k += is_faint[:, None, None] * _FAINT_SCORE / case.dim**0.5
        return k

    def _store(self, name: str, target: Tensor, tokens: Placement, values: Tensor) -> None:
        case = self._case
        q_scales = case.q_scales or ("one" if case.dtype == "int8" and not case.sage else None)
        if by := q_scales if name == "q" else case.cache_scales:
            typical = _TYPICAL_SCALES[case.dtype if case.is_8_bit else case.kv_dtype]
            heads = case.heads if name == "q" and not case.q_scales_by_kv_head else case.kv_heads
            self.options[f"{name}_scale"] = typical * (0.5 + self._uniform(by, heads))
            values /= typical
        stored, block_scales = quantize(values, target.dtype)
        self._write(target, tokens, stored)
        if block_scales is not None:
            self._write(self.options[f"{name}_block_scales"], tokens, block_scales)

    def _score_options(self) -> dict[str, Any]:
        case = self._case
        plain = ("causal", "window", "scale", "softcap", "ring_size", "return_softmax", "batch_invariant")
        options = {name: getattr(case, name) for name in plain}
        options["kept_tokens"] = case.kept_tokens or None
        options["chunk_size"] = case.chunk_size
        options["key_block_size"] = case.key_block_size if case.key_lists else None
        if case.ragged_q and case.bounded:
            options["max_seqlen_q"] = case.longest_query
        if case.alibi:
            options["alibi_slopes"] = 2 ** (-1 - 9 * self._uniform(case.alibi, case.heads))
        if case.sinks:
            options["sinks"] = 10 * self._uniform("head", case.heads) - 3
            options["sinks"][1::4] = -math.inf
        if case.dropout:
            seed = torch.randint(-(2**63), 2**63 - 1, (1,), generator=self._host_random)
            options |= {"dropout": case.dropout, "dropout_seed": self._uploaded(seed)}
        if case.variant:
            options["variant"] = random_variant(case, self.q)
        if case.tree_words:
            options["tree_mask"] = self._tree_mask()
        if case.fast_fp8:
            options["fast_fp8"] = True
        if case.skip_softmax:
            options["skip_softmax"] = case.skip_softmax
            options["skip_counts"] = torch.zeros(2, dtype=torch.int64, device=self._device)
        if case.out_dtype in ("fp8", "nvfp4"):
            options["out_scale"] = torch.full((1,), _TYPICAL_OUT_SCALE, device=self._device)
        return options

    def _tree_mask(self) -> Tensor:
        """Random bits, which take in every tree, and also rows without their own bit, which are causal."""
        shape = (*self.q.shape[:-2], self._case.tree_words)
        return self._uploaded(torch.randint(-(2**31), 2**31, shape, generator=self._host_random).int())

    def _write(self, target: Tensor, tokens: Placement, values: Tensor) -> None:
        target, values, used = as_bytes(target), as_bytes(values), tuple(map(self._uploaded, tokens.used))
        if tokens.heads is not None:
            values = torch.where(self._uploaded(tokens.heads[..., None]), values, target[used])
        target[used] = values
