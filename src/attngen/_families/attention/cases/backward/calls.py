"""The backward pass of a case, made ready to run. Its `out` and LSE are the reference's."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

import attngen
from attngen._core.verifying.memory import Guarded, filled
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.placement import place_queries
from attngen._families.attention.reference.evaluate import evaluate
from attngen._families.attention.reference.problem import Problem

_LARGE_CHANNEL = 192.0  # whose square float16 holds


class BackwardCall(Call):
    """`also` names further gradients. The LSE has a gradient if the case returns it.

    If `coarse`, some rows have scores so large that their LSE cannot tell the sum of their weights.
    """

    def __init__(
        self, case: Case, device: torch.device | str, also: Collection[str] = (), coarse: bool = False
    ) -> None:
        super().__init__(case, device)
        if coarse and case.bias:
            self.options["bias"][:, :, 1::3] = torch.finfo(self.options["bias"].dtype).min
        elif coarse:
            self.q[..., 1::3, :, 0] = self.k[..., 0] = _LARGE_CHANNEL
        for name in ("out", "max_seqlen_q", "return_softmax"):
            self.options.pop(name, None)
        self.inputs: dict[str, Tensor] = {"q": self.q, "k": self.k, "v": self.v}
        self.inputs |= {name: self.options[name] for name in also if name in self.options}
        self.guarded = {
            name: Guarded(x.shape, x.dtype, self.device, gaps=case.strided) for name, x in self.inputs.items()
        }
        result, leading = evaluate(self.problem(), torch.float32), self.q.shape[:-2]
        self.lse = torch.unflatten(result.softmax("lse"), 0, leading)
        self.out = self._in_used_rows(torch.unflatten(result.out, 0, leading))
        random = torch.Generator(self.device).manual_seed(case.seed + 3)
        self.grad_out = self._in_used_rows(torch.randn(self.out.shape, generator=random, device=self.device))
        self.grad_lse = None
        if case.return_softmax:
            self.grad_lse = torch.randn(self.lse.shape, generator=random, device=self.device)

    def problem(self, **changes: Any) -> Problem:
        arguments: dict[str, Any] = {"q": self.q, "k": self.k, "v": self.v}
        return Problem(**arguments | self.options | changes).with_few_waits()

    def bind(self, **changes: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        into = attngen.Gradients(**{name: self.guarded[name].tensor for name in self.inputs})
        options = {name: value for name, value in self.options.items() if value is not None}
        options |= {"grad_lse": self.grad_lse, "into": into, "backend": self.case.backend} | changes
        return (
            attngen.attention_backward,
            (self.grad_out, self.q, self.k, self.v, self.out, self.lse),
            options,
        )

    def _in_used_rows(self, values: Tensor) -> Tensor:
        """The others hold the filler."""
        rows = filled(values.shape, self.q.dtype, self.device, self.case.filler, 8 * self.case.strided)
        used = tuple(x.to(self.device, non_blocking=True) for x in place_queries(self.case).used)
        rows[used] = values[used].to(rows.dtype)
        return rows
