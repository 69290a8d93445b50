"""`attngen.rope.rotate` in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.cache_checks import expect_flags
from attngen._core.checks import REAL, expect, expect_device, expect_tensors
from attngen._core.overlap import is_same_view, require_apart, require_writable
from attngen._families.cache.reference.rotation import Rotation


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
    expect_tensors(x=x, positions=positions)
    expect("x", x, REAL, ("batch", "tokens", "heads", "dim"), ("tokens", "heads", "dim"))
    expect("out", out, (x.dtype,), x.shape)
    expect_device(x.device, out=out)
    expect_flags(rope_interleaved=rope_interleaved, mrope_interleaved=mrope_interleaved)
    require_writable("out", out)
    if not is_same_view(out, x):
        require_apart("out", out, x=x)
    rotation = Rotation(rope, rope_interleaved, positions, mrope_sections, mrope_interleaved)
    rotation.check(x)
    rows = torch.arange(x.shape[:-2].numel(), device=x.device)
    rotated = rotation.apply(x.flatten(0, -3), rotation.positions_of(rows)).view(x.shape)
    return rotated if out is None else out.copy_(rotated)
