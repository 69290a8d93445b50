"""The causal convolution, in float64."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.declared import check_declared
from attngen._families.linear.reference.requests import (
    Request,
    clear_unused_rows,
    requests_of,
    source_of,
    with_batch_options,
)
from attngen_families.linear.causal_conv import WIDTHS, CausalConv


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = "silu", **options: Any
) -> Tensor:
    """As `attngen.linear.causal_conv`. Tensors may also be float32 or float64."""
    return run(**declared_arguments(x, weight, bias, activation, options))


def declared_arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, options: dict[str, Any]
) -> Arguments:
    given: Arguments = {"x": x, "weight": weight, "bias": bias} | options
    if activation is None:
        given["skips_activation"] = True
    elif activation != "silu":
        raise ValueError(f"activation must be 'silu' or None, got {activation!r}")
    if (out := given.get("out")) is None:
        given["out"] = torch.empty_like(require_tensor("x", x), memory_format=torch.contiguous_format)
    return with_batch_options(given, out)


def run(**arguments: Any) -> Tensor:
    check_declared(call := CausalConv(**arguments))
    _check_width(call)
    requests = requests_of(call)
    states = [_initial_state(call, request) for request in requests]
    clear_unused_rows(call, requests)
    for request, state in zip(requests, states, strict=True):
        _convolve(call, request, state)
    return call.out


def _check_width(call: CausalConv) -> None:
    width = call.size.width
    if width not in WIDTHS:
        raise ValueError(f"weight must have a width from {WIDTHS[0]} to {WIDTHS[-1]}, got {width}")
    for name, pool in (("state", call.state), ("initial_state", call.initial_state)):
        if pool is not None and pool.shape[1] < width - 1:
            raise ValueError(f"{name} must have at least {width - 1} columns, got {pool.shape[1]}")


def _is_widened(call: Any) -> bool:
    return bool(call.keeps_drafts) or (call.accepted is not None and call.draft_slots is None)


def _initial_state(call: Any, request: Request) -> Tensor:
    kept, first = call.size.width - 1, 0
    if _is_widened(call) and request.stores and kept - 1 + request.length > call.size.columns:
        request.refuse("conv_tokens", request.length)
    if request.read_slot is None:
        return torch.zeros(kept, call.size.channels, dtype=torch.float64, device=call.x.device)
    if call.accepted is not None and call.draft_slots is None:
        accepted = int(call.accepted[request.index])
        first = max(accepted - 1, 0)
        if accepted < 0 or first + kept > call.size.columns:
            request.refuse("accepted", accepted)
    return source_of(call)[request.read_slot, first : first + kept].to(torch.float64, copy=True)


def _convolve(call: Any, request: Request, state: Tensor) -> None:
    kept = len(state)
    inputs = torch.cat([state, call.x[request.rows][: request.length].double()])
    paths = [list(range(kept))]  # the rows of inputs that make the state: at first, and after each token
    windows = []
    for token, parent in enumerate(request.parents):
        windows.append([*paths[parent + 1], kept + token])
        paths.append(windows[-1][1:])

    taps = torch.tensor(windows, dtype=torch.int64, device=inputs.device).view(-1, kept + 1)
    result = (inputs[taps] * call.weight.T.double()).sum(1)
    if call.bias is not None:
        result = result + call.bias.double()
    call.out[request.rows][: request.length] = result if call.skips_activation else silu(result)

    for offset, slot in request.stores:
        stored = inputs[1:] if _is_widened(call) and offset else inputs[paths[offset]]
        call.state[slot, : len(stored)] = stored
