"""The library's attention operation, which all four entry points share."""

from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad
from torch.compiler import is_dynamo_compiling

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.operation import Operator
from attngen._core.several_launches import held_steps
from attngen._families.attention.autograd import Differentiable, obstacle
from attngen._families.attention.options import add_options, unpacked
from attngen._families.attention.outputs import Result, checked_softmax_out, new_softmax
from attngen._families.attention.reference.attend import run
from attngen._families.attention.reference.checks import check_like_the_library
from attngen._families.attention.reference.problem import Problem
from attngen_families.attention.attention import Attention

_SOFTMAX = ("lse", "stats")
_RESULTS = ("out", *_SOFTMAX)


def attend(arguments: Arguments, owns_out: bool, options: dict[str, Any]) -> Result:
    """`arguments` has the tensors, `out` among them, and `options` the rest. Both are used up."""
    out = arguments["out"]
    softmax = workspace = backend = None
    new: tuple[str, ...] = _RESULTS if owns_out else _SOFTMAX
    if options:
        workspace, backend = options.pop("workspace", None), options.pop("backend", None)
        mode = options.pop("return_softmax", None)
        if "softmax_out" in options and (softmax := options.pop("softmax_out")) is not None:
            arguments[mode] = checked_softmax_out(softmax, require_tensor("out", out).shape[:-1], mode)
            new = ("out",) if owns_out else ()
        elif mode:
            softmax = arguments[mode] = new_softmax(out, mode)[0]
        if "cu_seqlens_q" in add_options(arguments, options):  # rows of no sequence must not keep old data
            arguments["clears_unused_out"], arguments["clears_unused_softmax"] = owns_out, True
    if is_grad_enabled() and new == _RESULTS and gets_gradients(arguments):
        out, lse = DIFFERENTIABLE(arguments, workspace, backend)
        return out if softmax is None else (out, lse)
    ATTENTION.run(arguments, workspace, backend, new)
    return out if softmax is None else (out, softmax)


def gets_gradients(arguments: Arguments) -> bool:
    """Whether an input requires one, and the call has a backward pass."""
    if is_dynamo_compiling():
        is_tracked = any(isinstance(x, Tensor) and x.requires_grad for x in arguments.values())
    else:
        is_tracked = _any_requires_grad(*arguments.values())
    return is_tracked and not _obstacle(arguments)


def _obstacle(arguments: Arguments) -> str:
    ATTENTION.require_tensors(arguments)
    if not is_dynamo_compiling() and held_steps() is not None:
        return "within a call of several launches"
    return obstacle(arguments)


def _on_cpu(
    q: Tensor, k: Any = None, v: Any = None, layout: int = 0, packed_kv_heads: int = 0, **arguments: Any
) -> None:
    q, k, v = unpacked(q, k, v, layout, packed_kv_heads)
    mode = next((name for name in _SOFTMAX if name in arguments), None)
    problem = Problem(q, k, v, return_softmax=mode, **arguments)
    check_like_the_library(problem)
    result = run(problem)
    if mode:
        arguments[mode].copy_(result[1])


ATTENTION = Operator(
    Attention, _on_cpu, forward_only=lambda arguments: _obstacle(arguments) or "with out or softmax_out"
)
DIFFERENTIABLE = Differentiable(partial(ATTENTION.run, new=_RESULTS))
