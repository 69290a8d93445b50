"""RoPE without a cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.cache.reference import rotate as reference
from attngen._families.cache.reference.rotation import unpack_rope, with_rope_unpacked
from attngen_families.cache.append_kv import Rotate

_ROTATE = Operator(Rotate, on_cpu=reference.write)


def _rotate(
    x: Tensor, rope: tuple[Tensor, Tensor], positions: Tensor, *, out: Tensor | None = None, **options: Any
) -> Tensor:
    result = require_tensor("x", x).new_empty(x.shape) if out is None else out
    cos, sin = unpack_rope(rope)
    given = {"x": x, "out": result, "rope_cos": cos, "rope_sin": sin, "positions": positions}
    if options:
        given |= with_rope_unpacked(options)
    _ROTATE.run(given, new=("out",) if out is None else ())
    return result


@implemented_by(_rotate)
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
