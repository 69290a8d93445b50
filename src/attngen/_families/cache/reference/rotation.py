"""Rotary position embeddings. The kernel takes the same float32 steps, and so gives the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attngen._core.checks import ANY_INDEX, expect, expect_device, expect_tensors, expect_within


def unpack_rope(rope: object) -> tuple[Tensor, Tensor]:
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        raise TypeError(f"rope must be a pair of tensors (cos, sin), not {type(rope).__name__}")
    return rope[0], rope[1]


def unpack_sections(sections: object) -> tuple[int, int, int]:
    if not (
        isinstance(sections, Sequence)
        and len(sections) == 3
        and all(isinstance(count, int) and count >= 0 for count in sections)
        and any(sections)
    ):
        raise ValueError(f"mrope_sections is {sections!r}, but needs three counts: time, height and width")
    return sections[0], sections[1], sections[2]


@dataclass(frozen=True)
class Rotation:
    rope: tuple[Tensor, Tensor]
    interleaved: bool
    positions: Tensor | None
    sections: Sequence[int] | None
    sections_interleaved: bool

    def check(self, heads: Tensor) -> None:
        cos, sin = unpack_rope(self.rope)
        expect_tensors(**{"rope's cos": cos, "rope's sin": sin})
        expect("rope's cos", cos, (torch.float32, heads.dtype), ("positions", "rotary_dim / 2"))
        expect("rope's sin", sin, (cos.dtype,), cos.shape)
        expect_device(heads.device, **{"rope's cos": cos, "rope's sin": sin}, positions=self.positions)
        if cos.numel() == 0 or 2 * cos.shape[1] > heads.shape[-1]:
            raise ValueError(
                f"rope's cos has shape {list(cos.shape)}, but needs a position and from 1 to "
                f"{heads.shape[-1] // 2} frequencies"
            )
        rows = () if self.sections is None else (3,)
        expect("positions", self.positions, ANY_INDEX, (*rows, *heads.shape[:-2]))
        if self.sections is None:
            if self.sections_interleaved:
                raise ValueError("mrope_interleaved needs mrope_sections")
        elif sum(unpack_sections(self.sections)) != cos.shape[1]:
            raise ValueError(f"mrope_sections is {self.sections}, but needs to sum to {cos.shape[1]}")
        elif self.positions is None:
            raise ValueError("mrope_sections needs positions")

    def positions_of(
        self, rows: Tensor, default: Tensor | None = None, skipped: Tensor | None = None
    ) -> Tensor:
        """The positions [1 or 3, rows] of the tokens at `rows`.

        Refuses any that the tables lack, except for a token that is `skipped`, which then gets 0.
        """
        if self.positions is None:
            assert default is not None
            name, positions = "the positions given by kv_lens", default[None]
        else:
            by_row = self.positions[None] if self.sections is None else self.positions
            name, positions = "positions", by_row.flatten(1)[:, rows]
        if skipped is not None:
            positions = positions.masked_fill(
                skipped & ((positions < 0) | (positions >= len(self.rope[0]))), 0
            )
        expect_within(f"{name}, which index rope,", positions, 0, len(self.rope[0]))
        return positions.long()

    def apply(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Rotates [tokens, heads, dim]."""
        count = self.rope[0].shape[1]
        frequencies = torch.arange(count, device=heads.device)
        by_frequency = positions[self._position_rows(frequencies)].T
        wide = torch.promote_types(heads.dtype, torch.float32)
        cos, sin = (table[by_frequency, frequencies].to(wide)[:, None] for table in self.rope)
        if self.interleaved:
            first, second = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        else:
            first, second = slice(0, count), slice(count, 2 * count)
        a, b = heads[..., first].to(wide), heads[..., second].to(wide)
        rotated = heads.clone(memory_format=torch.contiguous_format)
        rotated[..., first] = a * cos - b * sin
        rotated[..., second] = b * cos + a * sin
        return rotated

    def _position_rows(self, frequencies: Tensor) -> Tensor:
        if self.sections is None:
            return torch.zeros_like(frequencies)
        counts = frequencies.new_tensor(self.sections)
        if not self.sections_interleaved:
            return torch.repeat_interleave(counts)
        turn = frequencies % 3
        return torch.where(frequencies // 3 < counts[turn], turn, 0)
