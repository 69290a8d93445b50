"""Drafts that leave the state as it is, until it is known how many of them count."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect, require_count
from attngen._core.operation import Operator
from attngen._families.linear.reference import replay as reference
from attngen_families.linear.linear import SettleReplay

_SETTLE = Operator(SettleReplay, on_cpu=reference.settle)


class Replay(NamedTuple):
    """For each slot of a pool of states, a log of the latest tokens, which that state does not hold yet."""

    log: Tensor
    counts: Tensor

    @classmethod
    def of(cls, state: Tensor, capacity: int = 12) -> "Replay":
        """Makes empty logs.

        Args:
            state: The pool, `[slots, heads, value_dim, key_dim]`.
            capacity: The tokens in a log, at least as many as a request has in a step. A state is written
                only when its log is full.
        """
        expect("state", state, REAL, ("slots", "heads", "value_dim", "key_dim"))
        require_count("capacity", capacity)
        slots, heads, value_dim, key_dim = state.shape
        dtype = torch.promote_types(state.dtype, torch.float32)
        log = state.new_zeros((slots, heads, capacity, 2 * key_dim + value_dim), dtype=dtype)
        return cls(log, state.new_zeros((slots, heads, 2), dtype=torch.int32))

    def settle(
        self, state: Tensor, accepted: Tensor, *, slots: Tensor | None = None, pad_slot: int | None = None
    ) -> None:
        """Makes states whole, for a call without `replay` or for a copy, and empties their logs.

        Args:
            state: The pool, which is updated in place.
            accepted: `[batch]`: how many tokens of each request's last step count. Its next step passes 0.
            slots: `[batch]`. By default request b has slot b.
            pad_slot: A slot that is skipped, as -1 is.
        """
        logs = {"replay_log": self.log, "replay_counts": self.counts}
        _SETTLE.run({"state": state, **logs, "accepted": accepted, "slots": slots, "pad_slot": pad_slot})
