"""The backward pass of attention as a call of its own. Autograd makes it through `gradients_of`."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.gradients import in_aligned_rows
from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.attention.mask import Mask
from attngen._families.attention.options import Backend, Window, add_options, unpacked
from attngen._families.attention.reference import backward as reference
from attngen_families.attention.attention_backward import AttentionBackward

OPTIONS = frozenset(AttentionBackward.parameters())

_BACKWARD = Operator(AttentionBackward, reference.run)
_INPUTS, _OPTIONAL = reference.DIFFERENTIABLE[:3], reference.DIFFERENTIABLE[3:]
_RESULTS = tuple(f"grad_{name}" for name in reference.DIFFERENTIABLE)


class Gradients(NamedTuple):
    """Each is shaped as the argument of its name. The last four are None unless they were asked for."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    bias: Tensor | None = None
    distance_bias: Tensor | None = None


def gradients_of(arguments: Arguments, wanted: Collection[str], backend: str | None) -> dict[str, Tensor]:
    """`arguments` are a forward call's, which may be packed, with `grad_out` and perhaps `grad_lse`."""
    gradients = {name: _like(arguments[name]) for name in wanted}
    packing = arguments.get("layout", 0), arguments.get("packed_kv_heads", 0)
    call = {name: value for name, value in arguments.items() if name in OPTIONS}
    call |= {f"grad_{name}": gradient for name, gradient in gradients.items()}
    for names in (_INPUTS, _RESULTS[:3]):
        q, k, v = map(call.get, names)
        call.update(zip(names, unpacked(q, k, v, *packing), strict=True))
    call["grad_out"] = in_aligned_rows(call["grad_out"])
    _BACKWARD.run(call, backend=backend, new=_RESULTS)
    return gradients


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    also: Collection[str] = (),
    into: Gradients | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
    **options: Any,
) -> Gradients:
    if options.get("dropout") and options.get("dropout_seed") is None:
        raise ValueError("dropout needs the dropout_seed of the forward call")
    call = add_options({"q": q, "k": k, "v": v, "out": out, "lse": lse, "grad_out": grad_out}, options)
    if into is None:
        if isinstance(also, str) or any(name not in _OPTIONAL or name not in call for name in also):
            raise ValueError(f"also must list some of {', '.join(_OPTIONAL)} that are given, got {also!r}")
        into = Gradients(**{name: _like(require_tensor(name, call[name])) for name in (*_INPUTS, *also)})
    elif also:
        raise ValueError("also and into exclude each other")
    elif not isinstance(into, Gradients):
        raise TypeError(f"into must be an attngen.Gradients, got {type(into).__name__}")
    results = zip(_RESULTS, into, strict=True)
    _BACKWARD.run(call | {name: x for name, x in results if x is not None}, workspace, backend)
    return into


@implemented_by(_attention_backward)
def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    grad_lse: Tensor | None = None,
    also: Collection[str] = (),
    into: Gradients | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    dropout: float | None = None,
    dropout_seed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    batch_invariant: bool = False,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Gradients:
    """Computes the gradients of an `attention` call, as autograd does by itself.

    The options that are not listed here are those of that call. With the `out` and `lse` of a `merge`, and
    one part's keys and values, it gives that part's gradients and its term of the gradient of `q`.

    Args:
        grad_out: The gradient of `out`.
        q: As in the forward call: float16 or bfloat16, with a head size of up to 256.
        k: Likewise.
        v: Likewise.
        out: Its result.
        lse: Its LSE.
        grad_lse: The gradient of `lse`, if it has one.
        also: Those of "sinks", "alibi_slopes", "bias" and "distance_bias" whose gradients are wanted.
        into: Where to write, in place of `also`. Every element of each tensor is written.

    Returns:
        The gradients, which are 0 wherever no result depends on an element.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        BadValueError: An earlier call met a bad value on the device. Nothing was launched.
        NoKernelError: The library has no kernel for the call. The spec `training` has them.
    """
