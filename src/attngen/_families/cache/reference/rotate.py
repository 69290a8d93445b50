"""`attngen.rope.rotate` in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.declared import checked
from attngen._families.cache.reference.rotation import Rotation, with_rope_unpacked
from attngen_families.cache.append_kv import Rotate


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
    arguments = dict(locals())
    if out is None:
        arguments["out"] = require_tensor("x", x).new_empty(x.shape)
    return write(**with_rope_unpacked(arguments))


def write(**arguments: Any) -> Tensor:
    call = checked(Rotate, arguments)
    x, rotation = call.x, Rotation.of(call, call.x, call.mrope_sections, call.mrope_interleaved)
    rows = torch.arange(x.shape[:-2].numel(), device=x.device)
    rotated = rotation.apply(x.flatten(0, -3), rotation.positions_of(rows)).view(x.shape)
    return (x if call.out is None else call.out).copy_(rotated)
