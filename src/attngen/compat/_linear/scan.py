"""mamba_ssm's conventions for Mamba-2, as calls of `attngen.linear.mamba2`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from attngen import linear
from attngen.compat._linear.arguments import aligned, gates_beside, with_axes, with_shape
from attngen.compat._linear.sequences import Sequences, run

NO_LIMIT = (0.0, math.inf)


def scan(
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    z: Tensor | None,
    options: dict[str, Any],
    sequences: Sequences = None,
    initial: Tensor | None = None,
    final: Tensor | None = None,
) -> Tensor:
    """On tensors with tokens. `options` has the values of each head."""
    gate = None if z is None else silu(with_shape("z", z, *x.shape).float())
    by_token = {"x": aligned(x), "dt": gates_beside(x, dt), "b": aligned(b), "c": aligned(c)}
    out = run(linear.mamba2, by_token, options, sequences, initial, final)
    return out if gate is None else out.mul_(gate)


def scan_options(
    a: Tensor,
    d: Tensor | None,
    dt_bias: Tensor | None,
    has_softplus: bool,
    limit: Sequence[float] | None = None,
) -> dict[str, Any]:
    options: dict[str, Any] = {"a": a, "d": d, "dt_bias": dt_bias}
    if not has_softplus:
        options["skips_softplus"] = True
    if limit is not None and not (has_softplus and tuple(limit) == NO_LIMIT):
        options["dt_limit"] = limit
    return options


def step_arguments(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    d: Tensor | None,
    dt_bias: Tensor | None,
    has_softplus: bool,
) -> tuple[Tensor, dict[str, Any]]:
    """`dt` and the options, from the tensors of a decode step, which come broadcast to every channel."""
    if state.ndim == 3:
        raise NotImplementedError("attngen has no kernel for Mamba-1, whose state has no axis of heads")
    _, heads, dim, state_size = with_axes("state", state, "slots, heads, dim, dstate").shape
    batch = with_axes("x", x, "batch, heads, dim").shape[0]
    a = _of_each_head("A", with_shape("A", a, heads, dim, state_size), 2)
    dt = _of_each_head("dt", with_shape("dt", dt, batch, heads, dim), 1)
    if dt_bias is not None:
        dt_bias = _of_each_head("dt_bias", with_shape("dt_bias", dt_bias, heads, dim), 1)
    return dt, scan_options(a, d, dt_bias, has_softplus)


def _of_each_head(name: str, tensor: Tensor, broadcast_axes: int) -> Tensor:
    if any(tensor.stride()[-broadcast_axes:]):
        raise NotImplementedError(
            f"attngen has no kernel for a {name} that differs within a head. If it does not, pass one value "
            "for each head, broadcast by expand()"
        )
    return tensor[..., 0] if broadcast_axes == 1 else tensor[..., 0, 0]
