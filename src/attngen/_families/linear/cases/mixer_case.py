"""One call of a mixer, compared with the float64 recurrence. It must write nothing but its results."""

import math
import random
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.verdicts import Mismatch
from attngen._families.linear.cases.mixer_accuracy import Outcome, expect_accurate
from attngen._families.linear.cases.mixer_inputs import MixerInputs, among_nan
from attngen._families.linear.mixers import delta_rule, mamba2

_STRAY_ROWS = 3  # before and after those of ragged requests
_JUNK = 1 << 30  # in entries that are not in use
_SPARE_SLOTS = 3


@dataclass(frozen=True, repr=False)
class MixerCase(MixerInputs):
    """`states` says where states come from and go to:

    none         from zeros, to nowhere        own          slot b of `state`
    result       from zeros, to slot b         slots        `slots`
    initial      `initial_state`, to nowhere   read_slots   `read_slots`, to `slots`
    second_pool  `initial_state`, to slot b    second_slots `initial_state` at `read_slots`, to `slots`
    drafts       `draft_slots` and `accepted`  tree         those, and `parents`
    """

    lengths: tuple[int, ...] = (70,)
    layout: str = "ragged"  # or batched, or padded: ragged with seq_lens
    states: str = "slots"
    state_dtype: torch.dtype = torch.float32
    pool_layout: str = "dense"  # or with gaps between its slots or rows
    index_dtype: torch.dtype = torch.int32
    has_fresh: bool = False  # every second request has no initial state, and NaN in its slot
    pad_slot: int | None = None  # which the second request names
    checkpoints: int = 0  # columns, where `states` has slots
    brings_out: bool = True
    batch_invariant: bool = False
    seed: int = 0

    def __repr__(self) -> str:
        changed = [f for f in fields(self) if f.default is MISSING or getattr(self, f.name) != f.default]
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

    @property
    def operation(self) -> Callable[..., Tensor]:
        return mamba2 if self.mixer == "mamba2" else delta_rule

    def check(self, device: torch.device | str, backend: str | None = None) -> None:
        self.check_call(self.arguments(), device, backend)

    def check_call(
        self, given: dict[str, Any], device: torch.device | str, backend: str | None = None
    ) -> None:
        """For the case's arguments, which the caller may have altered."""
        placed = on_device(given, device)
        out = self.operation(**placed, backend=backend)
        after = on_device(placed, "cpu")
        written = expect_accurate(self, given, Outcome(out.cpu(), after.get("state")))
        for name, mask in zip(("out", "state"), written, strict=True):
            if name in given and mask is not None:
                after[name][mask] = given[name][mask]
        expect_same_memory(self, given, after)

    def arguments(self) -> dict[str, Any]:
        """On the CPU."""
        generator = torch.Generator().manual_seed(self.seed)
        is_real, given = self._rows()
        given |= self.tokens(is_real, generator) | self.parameters(generator) | self._states(generator)
        if self.brings_out:
            shape = (*is_real.shape, self.heads[1], self.dims[1])
            given["out"] = among_nan(torch.full(shape, math.nan), self.dtype, spare=8 * self.packed)
        return given | ({"batch_invariant": True} if self.batch_invariant else {})

    def indices(self, values: list[Any]) -> Tensor:
        """Strided if the tokens are."""
        dense = torch.tensor(values, dtype=self.index_dtype)
        return torch.stack([dense, torch.full_like(dense, _JUNK)], -1)[..., 0] if self.packed else dense

    def pool(self, slots: int, live: list[int], generator: torch.Generator) -> Tensor:
        """With NaN in all but the `live` slots."""
        shape = (self.heads[1], self.dims[1], self.dims[0])
        values = torch.full((slots, *shape), math.nan)
        values[live] = torch.randn((len(live), *shape), generator=generator) / 2
        if self.pool_layout == "slot_gaps":
            return among_nan(values.flatten(1), self.state_dtype, spare=24).view(values.shape)
        return among_nan(values, self.state_dtype, spare=8 * (self.pool_layout == "row_gaps"))

    def _rows(self) -> tuple[Tensor, dict[str, Any]]:
        lengths = {"seq_lens": self.indices(list(self.lengths))}
        if self.layout == "batched":
            is_real = torch.arange(max(self.lengths)) < torch.tensor(self.lengths)[:, None]
            return is_real, {} if is_real.all() else lengths
        is_padded = self.layout == "padded"
        rows = [length + is_padded * (0, 11, 2)[index % 3] for index, length in enumerate(self.lengths)]
        stray = _STRAY_ROWS * (sum(rows) > 8)  # so that small calls stay small
        offsets = list(accumulate(rows, initial=stray))
        is_real = torch.zeros(offsets[-1] + stray, dtype=torch.bool)
        for first, length in zip(offsets, self.lengths, strict=False):
            is_real[first : first + length] = True
        return is_real, {"cu_seqlens": self.indices(offsets)} | (lengths if is_padded else {})

    def _states(self, generator: torch.Generator) -> dict[str, Any]:
        batch = len(self.lengths)
        if self.states == "none":
            return {}
        if self.states == "result":
            return {"state": self.pool(batch, [], generator), "has_initial_state": False}
        resumes = [not self.has_fresh or index % 2 == 1 for index in range(batch)]
        given: dict[str, Any] = {"has_initial_state": torch.tensor(resumes)} if self.has_fresh else {}
        if self.states not in ("own", "initial", "second_pool"):
            return given | self._named_states(resumes, generator)
        live = self.pool(batch, [index for index in range(batch) if resumes[index]], generator)
        if self.states == "second_pool":
            given["state"] = self.pool(batch, [], generator)
        return given | {"state" if self.states == "own" else "initial_state": live}

    def _named_states(self, resumes: list[bool], generator: torch.Generator) -> dict[str, Any]:
        rng, batch = random.Random(self.seed), len(self.lengths)
        has_drafts = self.states in ("drafts", "tree")
        width = max(self.lengths) + 1 if has_drafts else 2 + self.checkpoints
        size = batch * width + _SPARE_SLOTS
        order = rng.sample(range(self.pad_slot == 0, size), batch * width)
        table = [order[index * width : (index + 1) * width] for index in range(batch)]
        if self.pad_slot is not None and batch > 1:
            table[1] = [self.pad_slot] * width
        table = [row if length else [_JUNK] * width for row, length in zip(table, self.lengths, strict=True)]

        named: dict[str, list[Any]]
        if has_drafts:
            accepted = [rng.randint(1, width) for _ in table]
            named = {"draft_slots": table, "accepted": accepted}
            read = [row[count - 1] for row, count in zip(table, accepted, strict=True)]
            if self.states == "tree":
                named["parents"] = [self._parents(row, rng) for row in table]
        else:
            read = [row[0] for row in table]
            named = {"slots": read} | self._checkpoints([row[2:] for row in table], rng)
            if self.states != "slots":
                read = named["read_slots"] = [row[1] for row in table]
                if self.lengths[0]:
                    read[-1] = read[0]  # two requests with one prefix
        live = {slot for slot, is_read in zip(read, resumes, strict=True) if is_read}
        pool = self.pool(size, sorted(live - {-1, self.pad_slot, _JUNK}), generator)
        given: dict[str, Any] = {name: self.indices(values) for name, values in named.items()} | {
            "state": pool
        }
        if self.states == "second_slots":
            given |= {"initial_state": pool, "state": self.pool(size, [], generator)}
        return given | ({"pad_slot": 0} if self.pad_slot == 0 else {})

    def _parents(self, slots: list[int], rng: random.Random) -> list[int]:
        if slots[0] == self.pad_slot:
            return list(range(-1, len(slots) - 1))
        return [rng.randrange(token) if token else _JUNK for token in range(len(slots))]

    def _checkpoints(self, table: list[list[int]], rng: random.Random) -> dict[str, list[Any]]:
        if not self.checkpoints:
            return {}
        slots, offsets = [], []
        for row, length in zip(table, self.lengths, strict=True):
            edges = (1, 16, 63, 64, 65, 128, length - 1, length, *(rng.randint(0, length) for _ in row))
            places = sorted({offset for offset in edges if 0 < offset <= length})
            count = min(len(places), rng.choice([len(row), len(row), len(row) - 1]))
            chosen = sorted(rng.sample(places, count))
            taken = dict(zip(sorted(rng.sample(range(len(row)), count)), chosen, strict=True))
            slots.append([slot if column in taken else -1 for column, slot in enumerate(row)])
            offsets.append([taken.get(column, _JUNK) for column in range(len(row))])
        return {"checkpoint_slots": slots, "checkpoint_offsets": offsets}


def on_device(given: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    """Copies tensors with all the memory around them. Views of one tensor stay so."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        memory = _memory_of(tensor)
        if memory.data_ptr() not in copies:
            copies[memory.data_ptr()] = memory.to(device, copy=True)
        elements = copies[memory.data_ptr()].view(tensor.dtype)
        return elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return {name: copy(value) if isinstance(value, Tensor) else value for name, value in given.items()}


def expect_same_memory(case: object, before: dict[str, Any], after: dict[str, Any]) -> None:
    for name, tensor in before.items():
        if isinstance(tensor, Tensor) and not torch.equal(_memory_of(tensor), _memory_of(after[name])):
            wrong = (_memory_of(tensor) != _memory_of(after[name])).nonzero()
            first = int(wrong[0]) // tensor.itemsize - int(tensor.storage_offset())
            raise Mismatch(
                f"{case}\n  {name}: {len(wrong)} bytes changed that hold no result, from element {first} on. "
                f"Its shape is {list(tensor.shape)}, and its strides are {list(tensor.stride())}"
            )


def _memory_of(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((count,), (1,), 0).view(torch.uint8)
