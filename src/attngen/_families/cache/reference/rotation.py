"""Rotary position embeddings. The kernel takes the same float32 steps, and so gives the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import expect_within
from attngen_families.operation import Operation


def unpack_rope(rope: object, name: str = "rope") -> tuple[Tensor, Tensor]:
    if not isinstance(rope, (tuple, list)) or len(rope) != 2:
        raise TypeError(f"{name} must be a pair of tensors (cos, sin), not {type(rope).__name__}")
    return rope[0], rope[1]


def _unpack_sections(sections: object) -> tuple[int, int, int]:
    if not (
        isinstance(sections, Sequence)
        and len(sections) == 3
        and all(isinstance(count, int) and count >= 0 for count in sections)
        and any(sections)
    ):
        raise ValueError(f"mrope_sections is {sections!r}, but needs three counts: time, height and width")
    return sections[0], sections[1], sections[2]


def with_rope_unpacked(arguments: dict[str, Any]) -> dict[str, Any]:
    """Changes `rope` and `mrope_sections`, as users give them, into what the operations declare."""
    if "rope" in arguments and (rope := arguments.pop("rope")) is not None:
        arguments["rope_cos"], arguments["rope_sin"] = unpack_rope(rope)
    if "mrope_sections" in arguments and (sections := arguments.pop("mrope_sections")) is not None:
        arguments["mrope_sections"] = _unpack_sections(sections)
    return arguments


@dataclass(frozen=True)
class Rotation:
    cos: Tensor
    sin: Tensor
    interleaved: bool
    positions: Tensor | None
    sections: Sequence[int] | None
    sections_interleaved: bool

    @classmethod
    def of(
        cls, call: Operation, heads: Tensor, sections: Sequence[int] | None = None, interleaved: bool = False
    ) -> "Rotation":
        """Checks a call's tables and sections against `heads`, [..., heads, dim]."""
        cos, positions, most = call.rope_cos, call.positions, heads.shape[-1] // 2
        if cos.numel() == 0 or call.size.frequencies > most:
            raise ValueError(
                f"rope's cos must have a position and from 1 to {most} frequencies, "
                f"got shape {list(cos.shape)}"
            )
        if positions is not None and positions.ndim != heads.ndim - 2 + bool(sections):
            form = "[3, ..., tokens] with" if sections else "[..., tokens] without"
            raise ValueError(f"positions must have shape {form} mrope_sections, got {list(positions.shape)}")
        if sections and sum(sections) != call.size.frequencies:
            raise ValueError(
                f"mrope_sections must sum to rope's {call.size.frequencies} frequencies, got {list(sections)}"
            )
        return cls(cos, call.rope_sin, call.rope_interleaved, positions, sections, interleaved)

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
            positions = positions.masked_fill(skipped & ((positions < 0) | (positions >= len(self.cos))), 0)
        expect_within(f"{name}, which index rope,", positions, 0, len(self.cos))
        return positions.long()

    def apply(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Rotates [tokens, heads, dim]."""
        count = self.cos.shape[1]
        frequencies = torch.arange(count, device=heads.device)
        by_frequency = positions[self._position_rows(frequencies)].T
        wide = torch.promote_types(heads.dtype, torch.float32)
        cos, sin = (table[by_frequency, frequencies].to(wide)[:, None] for table in (self.cos, self.sin))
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
