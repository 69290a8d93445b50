"""Runs a call of `attngen.linear` on `[batch, tokens, ...]`, whose rows may hold several sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen.compat._linear.arguments import with_shape


class Packing(NamedTuple):
    """A row's first sequence starts from the row's state, and its last leaves it. Others start from zeros."""

    offsets: Tensor  # into the rows, laid end to end
    tokens: int  # of a row

    def after(self, earlier: int) -> "Packing":
        """For rows that have so many more tokens in front, which belong to their first sequences."""
        begun_rows = (self.offsets + (self.tokens - 1)) // self.tokens
        return Packing(self.offsets + earlier * begun_rows, self.tokens + earlier) if earlier else self

    def read_slots(self) -> Tensor:
        return self._rows_that_start_at(self.offsets[:-1], 0)

    def slots(self) -> Tensor:
        return self._rows_that_start_at(self.offsets[1:], -1)

    def _rows_that_start_at(self, places: Tensor, shift: int) -> Tensor:
        is_edge = (places % self.tokens == 0) & (self.offsets.diff() > 0)
        return torch.where(is_edge, places // self.tokens + shift, -1)


# A tensor is `cu_seqlens`, whose sequences have a state each.
Sequences = Packing | Tensor | None


def packing_at(restarts: Tensor) -> Packing | None:
    """From bools `[batch, tokens - 1]`: whether each token but a row's first begins a sequence.

    Only the device knows how many there are. A graph cannot wait for that, and leaves room for the most.
    """
    numbers = pad(restarts, (1, 0), value=True).flatten().cumsum(0)
    if torch.compiler.is_compiling() or (restarts.is_cuda and torch.cuda.is_current_stream_capturing()):
        count = numbers.shape[0]
    elif not restarts.numel() or (count := int(numbers[-1])) == restarts.shape[0]:
        return None
    offsets = torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device))
    return Packing(offsets, restarts.shape[1] + 1)


def packing_of(seq_idx: Tensor | None, batch: int, tokens: int) -> Packing | None:
    if seq_idx is None:
        return None
    return packing_at(with_shape("seq_idx", seq_idx, batch, tokens).diff() != 0)


def new_states(like: Tensor, sequences: Sequences, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if isinstance(sequences, Tensor):
        return like.new_empty(sequences.numel() - 1, *shape, dtype=dtype)
    if sequences is None:
        return like.new_empty(like.shape[0], *shape, dtype=dtype)
    return like.new_zeros(like.shape[0], *shape, dtype=dtype)  # a caller's offsets may stop before a row ends


def run(
    call: Callable[..., Tensor],
    by_token: dict[str, Tensor],
    options: dict[str, Any],
    sequences: Sequences,
    initial: Tensor | None,
    final: Tensor | None,
) -> Tensor:
    """Reads `initial` and writes `final`, which may be one tensor. `options` is used up."""
    if final is not None:
        options["state"] = final
        if initial is None:
            options["has_initial_state"] = False
    if initial is not None and initial is not final:
        options["initial_state"] = initial
    if sequences is None:
        return call(**by_token, **options)

    first, *_ = by_token.values()
    batch, tokens = first.shape[:2]
    for name, tensor in by_token.items():
        if tensor.shape[:2] != (batch, tokens):
            raise ValueError(f"{name} must have {batch} rows of {tokens} tokens, got {list(tensor.shape)}")
        options[name] = tensor.flatten(0, 1)
    if isinstance(sequences, Packing):
        if sequences.tokens != tokens:
            raise ValueError(f"the packed sequences are for rows of {sequences.tokens} tokens, got {tokens}")
        if initial is not None:
            options["read_slots"] = sequences.read_slots()
        if final is not None:
            options["slots"] = sequences.slots()
        sequences = sequences.offsets
    return torch.unflatten(call(cu_seqlens=sequences, **options), 0, (batch, tokens))
