"""Drafts by replay. A slot's log has a row of (k, decay, u) for each token that its state does not hold yet.

Its two counts are the tokens that were accepted before the last step, and those of that step.
"""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import expect
from attngen._core.declared import checked
from attngen._families.linear.reference.requests import Request
from attngen_families.linear.linear import SettleReplay


def require_log_width(call: Any) -> None:
    if (log := call.replay_log) is not None:
        expect("replay.log", log, (log.dtype,), (*log.shape[:3], 2 * call.size.key_dim + call.size.value_dim))


class Log:
    """Of one request. Making it checks the request's values, and writes nothing."""

    def __init__(self, call: Any, request: Request) -> None:
        self._call, self._request, self._count = call, request, 0
        self._slot = request.stores[0][1] if request.stores else None
        if request.length > call.size.capacity:
            request.refuse("replay_tokens", request.length)
        if request.read_slot is None or not (accepted := int(call.accepted[request.index])):
            return
        for earlier, latest in call.replay_counts[request.read_slot].tolist():
            if min(earlier, latest) < 0 or earlier + latest > call.size.capacity:
                request.refuse("replay_counts", earlier + latest)
            if not 0 < accepted <= latest:
                request.refuse("accepted", accepted)
            self._count = earlier + accepted

    def replayed(self, state: Tensor) -> Tensor:
        """With the accepted tokens. The pool gets it too if the log has no room for the new ones."""
        call, length = self._call, self._request.length
        if self._slot is None:
            return state
        for row in call.replay_log[self._slot, :, : self._count].double().unbind(1):
            k, decay, u = row.split([call.size.key_dim, call.size.key_dim, call.size.value_dim], -1)
            state = state * decay[:, None] + u[..., None] * k[:, None]
        if self._request.read_slot is None or not length or self._count + length > call.size.capacity:
            call.state[self._slot], self._count = state, 0
        call.replay_counts[self._slot] = torch.tensor([self._count, length])
        return state

    def add(self, k: Tensor, decay: Tensor, u: Tensor) -> None:
        if self._slot is not None:
            self._call.replay_log[self._slot, :, self._count] = torch.cat([k, decay, u], -1)
            self._count += 1


def settle(**arguments: Any) -> None:
    call = checked(SettleReplay, arguments)
    require_log_width(call)
    if call.slots is None and call.size.pool != call.size.batch:
        raise ValueError(
            f"state must have a slot for each of the {call.size.batch} requests, or come with slots, "
            f"got {call.size.pool}"
        )
    logs = []
    for index, slot in enumerate(range(call.size.batch) if call.slots is None else call.slots.tolist()):
        if call.slots is None or slot not in (-1, call.pad_slot):
            request = Request(index, (), 0, slot, [(0, slot)], [])
            if not 0 <= slot < call.size.pool:
                request.refuse("slots", slot)
            logs.append((slot, Log(call, request)))
    for slot, log in logs:
        log.replayed(call.state[slot].double())
