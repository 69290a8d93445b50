"""Finds the tensors among a call's arguments, and sorts them for a traced graph."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import SymBool, Tensor

from attngen._core.checks import require_tensor
from attngen_families.operation import Operation
from attngen_families.parameters import Flag, In, Int, Out, Real, Text

Arguments = dict[str, Any]

_READS, _WRITES, _INTS, _FLOATS, _TEXTS = range(5)
_LIST_OF_KIND = {Flag: _INTS, Int: _INTS, Real: _FLOATS, Text: _TEXTS}


class Signature:
    """What the runtime needs of a declaration, as plain values, which torch.compile traces quickly."""

    def __init__(self, operation: type[Operation]) -> None:
        parameters = operation.parameters().values()
        self.function, self.writes_caches = operation.function, operation.writes_caches
        self.numbers = {p.name: number for number, p in enumerate(parameters)}
        self.labels = {p.name: p.label for p in parameters}
        self.tensors = {p.name: p.required for p in parameters if isinstance(p.kind, In)}
        self.first = next(name for name, required in self.tensors.items() if required)  # decides the device
        self.unless = {p.name: p.kind.unless for p in parameters if isinstance(p.kind, Out) and p.is_written}
        self.lists = frozenset(p.name for p in parameters if p.is_list)
        self._flags = frozenset(p.name for p in parameters if isinstance(p.kind, Flag))
        self._list_of = {p.name: _LIST_OF_KIND.get(type(p.kind), _READS) for p in parameters}

    def given_tensors(self, given: Arguments) -> list[tuple[str, Tensor]]:
        """With their names in messages."""
        return [
            (self.labels[name], require_tensor(self.labels[name], tensor))
            for name, value in given.items()
            if name in self.tensors and (value is not None or name == self.first)
            for tensor in self._items(name, value)
        ]

    def written_tensors(self, given: Arguments) -> list[Tensor]:
        return [x for name in given if self._is_written(name, given) for x in self._items(name, given[name])]

    def sorted_by_type(self, given: Arguments) -> tuple[Any, ...]:
        """The names of the items, and then the lists of what is read, written, an int, a float and a text."""
        names: list[list[str]] = [[], [], [], [], []]
        lists: list[list[Any]] = [[], [], [], [], []]
        for name, value in given.items():
            if value is not None or name in self._flags:
                index = _WRITES if self._is_written(name, given) else self._list_of[name]
                for item in self._items(name, value):
                    names[index].append(name)
                    lists[index].append(item if name in self.tensors else self._scalar(name, item))
        return " ".join([name for some in names for name in some]), *lists

    def by_name(self, names: str, lists: Iterable[list[Any]]) -> Arguments:
        """Undoes `sorted_by_type`."""
        required = (name for name, is_required in self.tensors.items() if is_required)
        given: Arguments = {name: [] if name in self.lists else None for name in required}
        for name, item in zip(names.split(), chain(*lists), strict=True):
            if name in self.lists:
                item = [*(given.get(name) or ()), item]
            given[name] = bool(item) if name in self._flags else item
        return given

    def _items(self, name: str, value: Any) -> list[Any]:
        return list(value) if name in self.lists else [value]

    def _is_written(self, name: str, given: Arguments) -> bool:
        return name in self.unless and given[name] is not None and given.get(self.unless[name]) is None

    def _scalar(self, name: str, value: Any) -> Any:
        """torch refuses other types, but would take a bool for a number."""
        if name in self._flags:
            if not isinstance(value, (int, SymBool)):
                raise TypeError(f"{self.labels[name]} must be a bool, got {type(value).__name__}")
            return 1 if value else 0
        if isinstance(value, bool):
            raise TypeError(f"{self.labels[name]} must be a number, got bool")
        return value
