"""One append_kv call: the checks of its arguments, and where its tokens go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.cache_checks import expect_flags, expect_ints
from attngen._core.checks import (
    ANY_INDEX,
    INDEX,
    REAL,
    expect,
    expect_device,
    expect_tensors,
    expect_within,
    require_positive,
)
from attngen._core.formats import is_quantized
from attngen._core.overlap import is_same_view, require_apart, require_writable
from attngen._core.page_map import PageMap, Slots
from attngen._core.ragged_rows import ragged_rows
from attngen._families.attention.reference.checks import check_block_scales
from attngen._families.attention.reference.problem import channels
from attngen._families.cache.reference.rotation import Rotation


class Placement(NamedTuple):
    rows: Tensor  # of the real tokens, counted through the whole of k
    sequences: Tensor
    positions: Tensor | None  # for the rotation: [1 or 3, rows]
    written: Tensor  # which of the rows go to the cache
    slots: Slots  # of those


@dataclass(frozen=True)
class AppendProblem:
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor | None
    kv_lens: Tensor | None
    slot_mapping: Tensor | None
    cu_seqlens_q: Tensor | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    kept_tokens: int | None
    ring_size: int | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_block_scales: Tensor | None
    v_block_scales: Tensor | None
    q: Tensor | None
    q_out: Tensor | None
    rope: tuple[Tensor, Tensor] | None
    rope_interleaved: bool
    positions: Tensor | None
    mrope_sections: Sequence[int] | None
    mrope_interleaved: bool

    @property
    def batch(self) -> int:
        if self.cu_seqlens_q is not None:
            return len(self.cu_seqlens_q) - 1
        return len(self.k) if self.k.ndim == 4 else 1

    @property
    def page_map(self) -> PageMap:
        assert self.page_table is not None
        ring = self.kept_tokens or 0, self.ring_size or 0
        return PageMap(self.page_table, self.kv_starts, *ring, *self.k_cache.shape[:2])

    @property
    def rotation(self) -> Rotation | None:
        if self.rope is None:
            return None
        return Rotation(
            self.rope, self.rope_interleaved, self.positions, self.mrope_sections, self.mrope_interleaved
        )

    def check(self) -> None:
        """Reads no tensor's values."""
        expect_tensors(k=self.k, v=self.v, k_cache=self.k_cache, v_cache=self.v_cache)
        expect_device(self.k.device, **vars(self))
        self._check_tokens()
        self._check_cache("k", self.k, self.k_cache, self.k_scale, self.k_block_scales)
        self._check_cache("v", self.v, self.v_cache, self.v_scale, self.v_block_scales)
        self._check_addressing()
        self._check_rotation()
        expect_flags(rope_interleaved=self.rope_interleaved, mrope_interleaved=self.mrope_interleaved)
        self._check_writes()

    def check_placement(self) -> None:
        """The checks that do not depend on what the cache holds."""
        self._check_tokens()
        self._check_addressing()
        self._check_rotation()

    def place(self) -> Placement:
        """Refuses the bad values among those in use."""
        starts, counts = self._real_rows()
        sequences = torch.repeat_interleave(counts)
        from_end = counts.cumsum(0)[sequences] - torch.arange(len(sequences), device=sequences.device)
        rows = (starts + counts)[sequences] - from_end
        if self.slot_mapping is not None:
            pages, page_size = self.k_cache.shape[:2]
            mapped = self.slot_mapping.flatten()[rows].long()
            expect_within("slot_mapping", mapped, -1, pages * page_size)
            skipped, written, tokens = mapped < 0, mapped >= 0, None
            slots = mapped[written] // page_size, mapped[written] % page_size
        else:
            assert self.kv_lens is not None
            tokens, page_map = self.kv_lens[sequences] - from_end, self.page_map
            page_map.expect_room(self.kv_lens * (counts > 0), "kv_lens")
            skipped, written = tokens < 0, tokens >= 0
            if page_map.ring_size:  # of the tokens that share a slot, the last one stays
                written &= (tokens < page_map.kept_tokens) | (from_end <= page_map.cycle)
            slots = page_map.slots(sequences[written], tokens[written], "kv_lens")
        positions = self.rotation.positions_of(rows, tokens, skipped) if self.rotation else None
        for name, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if scale is not None:
                require_positive(
                    name, scale.expand(self.batch, self.k.shape[-2])[torch.unique(sequences[~skipped])]
                )
        return Placement(rows, sequences, positions, written, slots)

    def _real_rows(self) -> tuple[Tensor, Tensor]:
        """Each sequence's first row, and how many from there are tokens."""
        if self.cu_seqlens_q is None:
            counts = torch.full((self.batch,), self.k.shape[-3], device=self.k.device)
            starts = counts.cumsum(0) - counts
        else:
            starts, counts = ragged_rows("cu_seqlens_q", self.cu_seqlens_q, len(self.k))
        if self.q_lens is None:
            return starts, counts
        used = counts > 0 if self.kv_lens is None else (counts > 0) & (self.kv_lens > 0)
        for index in (used & (self.q_lens > counts)).nonzero().flatten().tolist():
            raise ValueError(
                f"q_lens[{index}] is {int(self.q_lens[index])}, but its request has {int(counts[index])} rows"
            )
        return starts, counts.minimum(self.q_lens).clamp(min=0)

    def _check_tokens(self) -> None:
        batched, ragged = ("batch", "tokens", "kv_heads", "dim"), ("tokens", "kv_heads", "dim")
        expect("cu_seqlens_q", self.cu_seqlens_q, INDEX, ("batch + 1",))
        if self.cu_seqlens_q is None:
            expect("k", self.k, REAL, batched, *([] if self.slot_mapping is None else [ragged]))
        elif len(self.cu_seqlens_q) == 0:
            raise ValueError("cu_seqlens_q is empty, but needs batch + 1 offsets")
        else:
            expect("k", self.k, REAL, ragged)
        expect("v", self.v, (self.k.dtype,), (*self.k.shape[:-1], "dim_v"))
        expect("q_lens", self.q_lens, INDEX, (self.batch,))

    def _check_cache(
        self, name: str, new: Tensor, cache: Tensor, scale: Tensor | None, block_scales: Tensor | None
    ) -> None:
        heads, dim = new.shape[-2:]
        dtype = self.k_cache.dtype if is_quantized(self.k_cache.dtype) else new.dtype
        leading = ("pages", "page_size") if name == "k" else self.k_cache.shape[:2]
        expect(f"{name}_cache", cache, (dtype,), (*leading, heads, "dim"))
        if channels(cache) != dim:
            raise ValueError(f"{name}_cache has head size {channels(cache)}, but needs {name}'s, {dim}")
        if cache.shape[1] == 0:
            raise ValueError(f"{name}_cache has a page size of 0, but needs at least one token a page")
        expect(f"{name}_scale", scale, (torch.float32,), (), (1,), (1, 1), (heads,), (self.batch, heads))
        if scale is None and dtype == torch.int8:
            raise ValueError(
                f"an int8 {name}_cache needs {name}_scale, "
                "without which values would be rounded to whole numbers"
            )
        check_block_scales(f"{name}_block_scales", block_scales, dtype, cache.shape[:-1], dim)

    def _check_addressing(self) -> None:
        expect_ints(kept_tokens=self.kept_tokens, ring_size=self.ring_size)
        if self.slot_mapping is not None:
            self._refuse_given("excludes slot_mapping", "page_table kv_lens kv_starts kept_tokens ring_size")
            expect("slot_mapping", self.slot_mapping, ANY_INDEX, self.k.shape[:-2])
        elif self.page_table is None or self.kv_lens is None:
            raise ValueError("append_kv needs page_table and kv_lens, or slot_mapping")
        else:
            self.page_map.check(self.batch)
            expect("kv_lens", self.kv_lens, INDEX, (self.batch,))

    def _check_rotation(self) -> None:
        if self.q is None:
            self._refuse_given("needs q", "q_out")
        if self.rotation is None:
            self._refuse_given("needs rope", "q rope_interleaved positions mrope_sections mrope_interleaved")
            return
        self.rotation.check(self.k)
        if self.slot_mapping is not None and self.positions is None:
            raise ValueError("rope needs positions when there is a slot_mapping")
        if self.q is not None:
            expect("q", self.q, (self.k.dtype,), (*self.k.shape[:-2], "heads", self.k.shape[-1]))
            expect("q_out", self.q_out, (self.q.dtype,), self.q.shape)

    def _check_writes(self) -> None:
        in_place = self.q_out is None or is_same_view(self.q, self.q_out)
        others = {"k": self.k, "v": self.v, "q": None if in_place else self.q}
        for name in ("q" if in_place else "q_out", "k_cache", "v_cache", "k_block_scales", "v_block_scales"):
            written = getattr(self, name)
            require_writable(name, written)
            require_apart(name, written, **others)
            others[name] = written

    def _refuse_given(self, reason: str, names: str) -> None:
        for name in names.split():
            value = getattr(self, name)
            if isinstance(value, Tensor) or value:
                raise ValueError(f"{name} {reason}")
