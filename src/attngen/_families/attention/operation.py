"""The library's attention operation, which all four entry points share."""

from typing import Any

from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.operation import Operator
from attngen._families.attention.options import add_options
from attngen._families.attention.outputs import Result, checked_softmax_out, new_softmax
from attngen._families.attention.reference.attend import run
from attngen._families.attention.reference.checks import check_like_the_library
from attngen._families.attention.reference.problem import Problem
from attngen_families.attention.attention import Attention, Layout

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
    ATTENTION.run(arguments, workspace, backend, new)
    return out if softmax is None else (out, softmax)


def _on_cpu(
    q: Tensor, k: Any = None, v: Any = None, layout: int = 0, packed_kv_heads: int = 0, **arguments: Any
) -> None:
    if layout == Layout.PACKED_QKV:
        q, k, v = (
            q.tensor_split([-2 * packed_kv_heads, -packed_kv_heads], -2) if packed_kv_heads else q.unbind(-3)
        )
    elif layout == Layout.CONTIGUOUS_Q_KV:
        k, v = k.unbind(-3)
    mode = next((name for name in _SOFTMAX if name in arguments), None)
    problem = Problem(q, k, v, return_softmax=mode, **arguments)
    check_like_the_library(problem)
    result = run(problem)
    if mode:
        arguments[mode].copy_(result[1])


ATTENTION = Operator(Attention, _on_cpu)
