"""Checks the gradients of a merge against float64 autograd. Its kernel sums in float32, and rounds once."""

import torch
from torch import Tensor

from attngen._core.verifying.memory import Guarded, guards_hold
from attngen._core.verifying.twins import expect_close, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.attention.cases.merge import CHOICES, MergeCase
from attngen._families.attention.merge import MOST_TENSORS, merge_backward

_CASES = 15
_NOISE = 16 * torch.finfo(torch.float32).eps


def _by_autograd(outs: Tensor, lses: Tensor, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
    is_empty = lses.isinf()
    leaves = [x.double().nan_to_num(0, neginf=-1e300).requires_grad_() for x in (outs, lses)]
    with torch.enable_grad():
        results = (leaves[1].softmax(0)[..., None] * leaves[0]).sum(0), leaves[1].logsumexp(0)
        of_outs, of_lses = torch.autograd.grad(results, leaves, (grad_out.double(), grad_lse.double()))
    return of_outs.masked_fill(is_empty[..., None], 0), of_lses.masked_fill(is_empty, 0)


def _check(case: MergeCase, offset: float, with_lse: bool, device: torch.device) -> None:
    outs, lses = case.parts_on(device)
    lses += offset
    generator = torch.Generator().manual_seed(1)
    grad_out = torch.randn(outs.shape[1:], generator=generator).to(case.dtype)
    grad_lse = torch.randn(lses.shape[1:], generator=generator) * with_lse
    expected = _by_autograd(outs.cpu(), lses.cpu(), grad_out, grad_lse)
    grad_out[lses.isinf().all(0).cpu()] = torch.nan  # where no part saw a key

    stacked = case.stacked or case.parts > MOST_TENSORS
    guarded = [Guarded(x.shape, x.dtype, device, gaps=True) for x in (outs, lses)]
    of_outs, of_lses = (x.tensor for x in guarded)

    def listed(stack: Tensor) -> list[Tensor]:
        return list(torch.split(stack, case.parts // 2 + 1) if stacked else stack)

    upstream = grad_out.to(device), grad_lse.to(device) if with_lse else None
    merge_backward(listed(outs), listed(lses), listed(of_outs), listed(of_lses), *upstream, stacked)

    label = f"{case}, LSEs near {offset}"
    if not guards_hold(guarded):
        raise Mismatch(f"{label}\n  bytes around a gradient were written")
    format_ = torch.finfo(case.dtype)
    found = [x.tensor.double() for x in guarded]
    expect_close(
        label,
        "outs",
        found[0],
        expected[0],
        rtol=format_.eps / 2 + 2 * _NOISE,
        atol=format_.tiny * format_.eps,
    )
    expect_close(label, "lses", found[1], expected[1], rtol=_NOISE, atol=4 * _NOISE * case.dim**0.5)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    outs, lses = MergeCase().parts_on("cpu")
    lists = {"outs": [outs], "lses": [lses], "grad_outs": [outs.clone()], "grad_lses": [lses.clone()]}
    expect_kernel(kernel, merge_backward, lists | {"grad_out": outs[0], "grad_lse": None, "stacked": True})
    choices = {name: CHOICES[name] for name in ("dtype", "rows", "dim", "parts", "stacked")}
    for mixture in mixtures(choices | {"offset": (0, 0, -1e9), "with_lse": (False, True)}, _CASES):
        offset, with_lse = mixture.pop("offset"), mixture.pop("with_lse")
        _check(MergeCase(**mixture), offset, with_lse, torch.device(device))
