"""Judges gradients: against float64 autograd, they may be at most twice as far off as plain PyTorch's.

A backward pass is given a rounded `out`, where plain PyTorch keeps its weights. So a value is also allowed
what that rounding does to it in float64, its own rounding, and the noise of float32 sums that cancel, which
is all that is left where a row has one key.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from attngen._core.verifying.memory import guard_faults
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.reference.evaluate import evaluate
from attngen._families.attention.reference.sequences import key_spans, query_spans

# A sequence is held to the baseline's error on that sequence alone, unless it has fewer queries or keys.
_FEWEST_TOKENS = 16
_NOISE = 2.0**-14  # for inputs of about 1

Gradients = dict[str, Tensor]


def verify(call: BackwardCall) -> Gradients:
    """Runs the call among guards and poison, and returns its gradients if they are right."""
    call.run_guarded()
    found = {name: call.guarded[name].tensor for name in call.inputs}
    faults = guard_faults(call.guarded)
    if faults := [*faults, *_faults(call, found)]:
        raise Mismatch("\n  ".join([f"{call.case!r}, with the gradients of {', '.join(found)}", *faults]))
    return found


class _Autograd:
    """Through the reference, with every intermediate tensor held in `dtype`."""

    def __init__(self, call: BackwardCall, dtype: torch.dtype) -> None:
        self._leaves = {
            name: (x.double() if dtype == torch.float64 else x).detach().requires_grad_()
            for name, x in call.inputs.items()
        }
        with torch.enable_grad():
            self.out, maximum, total = evaluate(call.problem(**self._leaves), dtype)
            self._lse = maximum.masked_fill(total == 0, 0) + total.masked_fill(total == 0, 1).log()

    def gradients(self, grad_out: Tensor, grad_lse: Tensor) -> Gradients:
        pairs = [
            (x, dx.to(x.dtype)) for x, dx in ((self.out, grad_out), (self._lse, grad_lse)) if x.requires_grad
        ]
        leaves = list(self._leaves.values())
        found = [torch.zeros_like(leaf) for leaf in leaves]
        if pairs:
            results, seeds = zip(*pairs, strict=True)
            with torch.autograd.set_multithreading_enabled(False):  # to stay in the caller's CUDA context
                found = [
                    *torch.autograd.grad(results, leaves, seeds, retain_graph=True, materialize_grads=True)
                ]
        return {name: x.double() for name, x in zip(self._leaves, found, strict=True)}


def _faults(call: BackwardCall, found: Gradients) -> Iterator[str]:
    grad_out, out = (x.flatten(0, -3).nan_to_num(0).double() for x in (call.grad_out, call.out))
    grad_lse = torch.zeros_like(out[..., 0]) if call.grad_lse is None else call.grad_lse.flatten(0, -2)
    in_float64 = _Autograd(call, torch.float64)
    exact = in_float64.gradients(grad_out, grad_lse)
    # An error in `out` is one in δ, as is a gradient of the LSE.
    shifts = in_float64.gradients(0 * grad_out, (grad_out * (out - in_float64.out.detach())).sum(-1))
    plain = _Autograd(call, call.q.dtype).gradients(grad_out, grad_lse)
    for name, gradient in found.items():
        expected, format_ = exact[name], torch.finfo(gradient.dtype)
        if not expected.numel():
            continue
        # The shift is rounded too, in dS and in the result. That shows where plain PyTorch is exact.
        errors = (plain[name] - expected).abs() + shifts[name].abs() * (format_.eps / 2)
        if name in ("q", "k", "v"):
            baseline, is_unused = _by_sequence(call, name, errors)
            noise = _NOISE
        else:
            baseline, is_unused = errors.max(), torch.zeros_like(errors, dtype=torch.bool)
            noise = _NOISE * (1 if name == "sinks" and gradient.ndim > 1 else max(1, len(out) ** 0.5))
        bound = 2 * baseline + shifts[name].abs() + expected.abs() * (format_.eps / 2) + noise
        excess = ((gradient.double() - expected).abs() - bound.masked_fill(is_unused, 0)).nan_to_num(
            torch.inf
        )
        if (wrong := excess > 0).any():
            worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
            spans = ", ".join(f"{int(x.min())}-{int(x.max())}" for x in wrong.nonzero().T)
            yield (
                f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong "
                f"({int(gradient.isnan().sum())} NaN or unwritten), within [{spans}]. At {list(worst)}: "
                f"{float(gradient[worst]):.6g}, not {float(expected[worst]):.6g} +- {float(bound[worst]):.3g}"
            )


def _by_sequence(call: BackwardCall, name: str, errors: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the largest of its sequence's errors, and whether it is in no sequence, and so is 0."""
    problem = call.problem()
    queries, keys = query_spans(problem), key_spans(problem)
    starts, _, lengths = queries if name == "q" else keys
    if name != "q" and problem.cu_seqlens_k is None:
        starts = starts + torch.arange(problem.batch) * errors.shape[1]
    of_tokens = errors.amax((-2, -1)).flatten()
    baseline = torch.full_like(of_tokens, -1)
    is_short = torch.minimum(queries.lengths, keys.lengths) < _FEWEST_TOKENS
    for start, length, short in zip(starts.tolist(), lengths.tolist(), is_short.tolist(), strict=True):
        if length:
            own = slice(start, start + length)
            baseline[own] = (of_tokens if short else of_tokens[own]).max()
    baseline = baseline.view(*errors.shape[:-2], 1, 1)
    return baseline, baseline < 0
