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
    decay: Tensor  # exp(g), for each key channel or for all
    beta: Tensor


def attend(call: Any, tokens: Tokens, *, subtracts: bool, added: Tensor | None = None) -> Tensor:
    """Writes the results of a checked call. `subtracts` picks the delta rule."""
    heads, key_heads = call.size.heads, call.size.key_heads
    if not key_heads or heads % key_heads:
        raise ValueError(f"the {heads} heads of the values must be a multiple of the {key_heads} of the keys")
    replay.require_log_width(call)
    q, k = (x.repeat_interleave(heads // key_heads, -2) for x in (tokens.q, tokens.k))
    tokens = tokens._replace(q=q, k=k)
    requests = requests_of(call)
    logs = [replay.Log(call, request) if call.replay_log is not None else None for request in requests]
    states = [_initial_state(call, request, tokens.v) for request in requests]
    out: Tensor = call.out
    clear_unused_rows(call, requests)
    for request, log, state in zip(requests, logs, states, strict=True):
        own = Tokens(*(x[request.rows] for x in tokens))
        result = _attend_request(call, request, own, state, log, subtracts)
        out[request.rows][: request.length] = result + (
            0 if added is None else added[request.rows][: len(result)]
        )
    return out


def _initial_state(call: Any, request: Request, like: Tensor) -> Tensor:
    state = like.new_zeros(call.size.heads, call.size.value_dim, call.size.key_dim)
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
    result = torch.empty_like(tokens.v[: request.length])
    for token, parent in enumerate(request.parents):
        if parent != token - 1:
            state = initial if parent < 0 else call.state[slots_after[parent + 1][0]].double()
        q, k, v, decay, beta = (x[token] for x in tokens)
        state = state * decay[:, None]
        u = beta[:, None] * (v - (state @ k[..., None])[..., 0] if subtracts else v)
        state = state.addcmul(u[..., None], k[:, None])
        result[token] = (state @ q[..., None])[..., 0]
        for slot in slots_after.get(token + 1, ()):
            call.state[slot] = state
        if log:
            log.add(k, decay.expand_as(k), u)
    return result
