"""The gated RMS norm after a mixer."""

from typing import Any, Literal

from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.linear.reference import norm as reference
from attngen_families.linear.gated_norm import GatedNorm

_GATED_NORM = Operator(GatedNorm, on_cpu=reference.run)


def _gated_norm(
    x: Tensor,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    given = reference.declared_arguments(x, gate, weight, eps, activation, options)
    _GATED_NORM.run(given, new=("out",) if options.get("out") is None else ())
    result: Tensor = given["out"]
    return result


@implemented_by(_gated_norm)
def gated_norm(
    x: Tensor,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float,
    activation: Literal["silu", "sigmoid"] = "silu",
    gates_first: bool = False,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight * silu(gate)`, with the mean over the last axis.

    It computes in float32, and rounds once. Tensors may have any strides.

    Args:
        x: `[..., channels]`, with two to four axes. It, `gate` and `weight` may each be float32, bf16 or
            fp16.
        gate: Shaped like `x`.
        weight: `[channels]`.
        eps: Added to the mean of the squares.
        activation: That of the gate. Kimi Delta Attention has "sigmoid".
        gates_first: Multiplies `x` by the activated gate before the norm, as Mamba-2 does.
        group_size: Takes a mean for each run of so many channels.
        out: Where to write the result. It may be `x` or `gate`.

    Returns:
        `out`, with the shape and dtype of `x`. A new one is contiguous.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
