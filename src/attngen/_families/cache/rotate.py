"""RoPE without a cache, and the options that it shares with append_kv."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.old_operation import Operation
from attngen._families.cache.reference import rotate as reference
from attngen._families.cache.reference.rotation import unpack_rope, unpack_sections

NO_SECTIONS = (0, 0, 0)


class _Arguments(NamedTuple):
    """In the order of templates/binding/append_kv.cpp."""

    x: Tensor
    out: Tensor
    cos: Tensor
    sin: Tensor
    rope_interleaved: bool
    positions: Tensor
    time_section: int
    height_section: int
    width_section: int
    mrope_interleaved: bool


def rotate(
    x: Tensor,
    rope: tuple[Tensor, Tensor],
    positions: Tensor,
    *,
    rope_interleaved: bool = False,
    mrope_sections: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Rotates `x`, `[batch, tokens, heads, dim]` or `[tokens, heads, dim]`, as `append_kv` rotates q and k.

    The other arguments are those of `append_kv`. The result is a new tensor, or `out`, which may be `x`. A
    token whose position the tables lack is reported, and becomes NaN.
    """
    if out is None:
        out = require_tensor("x", x).new_empty(x.shape)
    sections = NO_SECTIONS if mrope_sections is None else unpack_sections(mrope_sections)
    _ROTATE.run(
        _Arguments(x, out, *unpack_rope(rope), rope_interleaved, positions, *sections, mrope_interleaved)
    )
    return out


def keywords_of(arguments: NamedTuple) -> dict[str, Any]:
    """An operation's flat arguments, with the tables and the sections joined again."""
    keywords = arguments._asdict()
    cos, sin = keywords.pop("cos"), keywords.pop("sin")
    sections = tuple(keywords.pop(f"{axis}_section") for axis in ("time", "height", "width"))
    rope = None if cos is None and sin is None else (cos, sin)
    return keywords | {"rope": rope, "mrope_sections": sections if any(sections) else None}


_ROTATE = Operation(
    "rotate",
    _Arguments,
    writes=("out",),
    on_cpu=lambda arguments: reference.rotate(**keywords_of(arguments)),
)
