"""The recurrence of linear attention, a token at a time and in float64."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._families.linear.reference import replay
from attngen._families.linear.reference.requests import Request, clear_unused_rows, requests_of, source_of


class Tokens(NamedTuple):
    """Each starts with the call's axes of tokens, and then one of heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # for each key channel or for all
    beta: Tensor
    skip: Tensor  # is added to the result

    def of(self, request: Request) -> "Tokens":
        return Tokens(*(x[request.rows][: request.length] for x in self))


def attend(call: Any, tokens: Tokens, *, subtracts: bool) -> Tensor:
    """Writes the results of a checked call. `subtracts` picks the delta rule."""
    replay.require_log_width(call)
    requests = requests_of(call)
    logs = [replay.Log(call, request) if call.replay_log is not None else None for request in requests]
    states = [initial_state_of(call, request) for request in requests]
    out: Tensor = call.out
    clear_unused_rows(call, requests)
    for request, log, state in zip(requests, logs, states, strict=True):
        own = tokens.of(request)
        result = _attend_request(call, request, own, state, log, subtracts)
        out[request.rows][: request.length] = result + own.skip
    return out


def initial_state_of(call: Any, request: Request) -> Tensor:
    shape = (call.size.heads, call.size.value_dim, call.size.key_dim)
    state: Tensor = call.out.new_zeros(shape, dtype=torch.float64)
    return state if request.read_slot is None else state.copy_(source_of(call)[request.read_slot])


def _attend_request(
    call: Any, request: Request, tokens: Tokens, initial: Tensor, log: replay.Log | None, subtracts: bool
) -> Tensor:
    slots_after: dict[int, list[int]] = {}
    for offset, slot in () if log else request.stores:
        slots_after.setdefault(offset, []).append(slot)
    state = log.replayed(initial) if log else initial
    for slot in slots_after.get(0, ()):
        call.state[slot] = state
    result = torch.empty_like(tokens.v)
    columns = (
        tokens.q[..., None],
        tokens.k[:, :, None],
        tokens.v,
        tokens.g.exp()[:, :, None],
        tokens.beta[..., None],
    )
    for token, parent in enumerate(request.parents):
        if parent != token - 1:
            state = call.state[slots_after[parent + 1][0]].double()
        q, k, v, decay, beta = (x[token] for x in columns)
        state = state * decay
        u = beta * (v - (state @ k.mT)[..., 0] if subtracts else v)
        state.addcmul_(u[..., None], k)
        result[token] = (state @ q)[..., 0]
        for slot in slots_after.get(token + 1, ()):
            call.state[slot] = state
        if log:
            log.add(k[:, 0], decay.expand_as(k)[:, 0], u)
    return result
