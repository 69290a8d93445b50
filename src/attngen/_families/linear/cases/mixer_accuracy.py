"""How far a mixer's results and states may be from the float64 recurrence.

Token by token, all is float32: each element is within one rounding to its dtype, plus 2 ** -16 of the largest
in its head. In chunks, a head's root mean square error is at most twice that of plain PyTorch in the inputs'
dtype, or of one rounding if that is more. Single errors scatter, and may be four times the worst of those.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.linear.cases.plain_chunks import in_chunks
from attngen._families.linear.reference.calls import as_declared
from attngen._families.linear.reference.mixers import delta_rule_tokens, mamba2_tokens
from attngen._families.linear.reference.recurrence import attend, initial_state_of
from attngen._families.linear.reference.requests import requests_of
from attngen_families.linear.linear import DeltaRule, Mamba2

MOST_STEPPED = 8  # a longer request is taken in chunks
FLOAT32_NOISE = 2.0**-16


class Outcome(NamedTuple):
    out: Tensor
    state: Tensor | None


def expect_accurate(case: object, given: dict[str, Any], found: Outcome) -> Outcome:
    """`given` is the call as it was before. Returns masks of the rows and slots that it should write."""
    is_delta_rule = "q" in given
    arguments = as_declared(dict(given), given["v" if is_delta_rule else "x"])
    call: Any = checked(DeltaRule if is_delta_rule else Mamba2, arguments)
    tokens = delta_rule_tokens(call) if is_delta_rule else mamba2_tokens(call)
    call.out = torch.full_like(tokens.v, math.nan)
    call.state = None if call.state is None else call.state.double()
    plain = Outcome(call.out.clone(), None if call.state is None else call.state.clone())

    rows = torch.zeros(call.out.shape[:-2], dtype=torch.int8)
    slots = torch.zeros(0 if call.state is None else len(call.state), dtype=torch.int8)
    stepped, chunked = 1, 2
    for request in requests_of(call):
        is_long = request.length > (0 if call.batch_invariant else MOST_STEPPED)
        kind = chunked if is_long and call.draft_slots is None else stepped
        rows[request.rows][: request.length] = kind
        slots[[slot for _, slot in request.stores]] = kind
        if kind == chunked:
            initial, stops = initial_state_of(call, request), [offset for offset, _ in request.stores]
            result, states = in_chunks(
                tokens.of(request), initial, stops, found.out.dtype, subtracts=is_delta_rule
            )
            plain.out[request.rows][: request.length] = result
            if plain.state is not None:
                for offset, slot in request.stores:
                    plain.state[slot] = states[offset].to(given["state"].dtype)
    exact = Outcome(attend(call, tokens, subtracts=is_delta_rule), call.state)

    # A branch of a tree starts from a state that was rounded for its slot.
    noise = FLOAT32_NOISE + (0 if call.parents is None else torch.finfo(given["state"].dtype).eps)
    for name, got, wanted, yardstick, kinds in zip(
        Outcome._fields, found, exact, plain, (rows, slots), strict=True
    ):
        if got is not None and wanted is not None and yardstick is not None:
            expect_one_rounding(case, name, got, wanted, kinds == stepped, noise)
            _expect_like_plain(case, name, got, wanted, yardstick, kinds == chunked, found.out.dtype)
    is_cleared = (rows == 0) & (exact.out == 0).flatten(-2).all(-1)
    if (found.out[is_cleared] != 0).any():
        wrong = is_cleared & (found.out != 0).flatten(-2).any(-1)
        raise Mismatch(f"{case}\n  out: the unused rows {wrong.nonzero()[:8].tolist()} are not zeros")
    return Outcome((rows > 0) | is_cleared, slots > 0)


def expect_one_rounding(
    case: object, name: str, found: Tensor, exact: Tensor, chosen: Tensor, noise: float = FLOAT32_NOISE
) -> None:
    """`chosen` is a mask of the axes before the heads."""
    if chosen.any():
        info, sizes = torch.finfo(found.dtype), exact[chosen].abs()
        allowed = sizes.clamp(min=info.tiny) * info.eps / 2 + noise * _by_head(sizes, "amax")
        _expect_within(case, f"{name}, token by token", found[chosen], exact[chosen], allowed, chosen)


def _expect_like_plain(
    case: object, name: str, found: Tensor, exact: Tensor, plain: Tensor, chosen: Tensor, dtype: torch.dtype
) -> None:
    if not chosen.any():
        return
    found, exact = found[chosen], exact[chosen]
    errors = (plain[chosen] - exact).abs()
    rounding = exact.abs() * torch.finfo(dtype).eps / 2 + torch.finfo(torch.float32).tiny
    worst = _by_head(torch.maximum(errors, rounding), "amax")
    _expect_within(case, f"{name}, in chunks", found, exact, 4 * worst.expand_as(exact), chosen)
    error, usual, least = (
        _by_head(x.square(), "mean").sqrt().flatten() for x in (found - exact, errors, rounding)
    )
    if (error > 2 * torch.maximum(usual, least)).any():
        ratios = [round(ratio, 2) for ratio in (error / torch.maximum(usual, least)).tolist()]
        raise Mismatch(f"{case}\n  {name}, in chunks: the heads' errors are {ratios} times plain PyTorch's")


def _by_head(values: Tensor, reduction: str) -> Tensor:
    reduced: Tensor = getattr(values, reduction)((0, *range(2, values.ndim)), keepdim=True)
    return reduced


def _expect_within(
    case: object, name: str, found: Tensor, exact: Tensor, allowed: Tensor, chosen: Tensor
) -> None:
    is_wrong = ~((found - exact).abs() <= allowed)
    if is_wrong.any():
        wrong = is_wrong.nonzero()
        at, places = tuple(wrong[0].tolist()), chosen.nonzero()[wrong[:, 0].unique()].squeeze(1).tolist()
        raise Mismatch(
            f"{case}\n  {name}: {len(wrong)} of {found.numel()} are wrong, {int(found.isnan().sum())} NaN, "
            f"in heads {wrong[:, 1].unique().tolist()} of {len(places)} rows or slots: {places[:12]}. "
            f"At {list(at[1:])} of the first is {found[at]:.6g}, not {exact[at]:.6g} within {allowed[at]:.2g}"
        )
