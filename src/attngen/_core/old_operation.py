"""Routes an operation to the library, the CPU reference, a traced graph or a plan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _increment_version
from torch.compiler import is_compiling, is_dynamo_compiling

from attngen._core import bad_values, cache_writes, gradients, library, operation, planning
from attngen._core.checks import require_tensor
from attngen._core.errors import Reported
from attngen._core.several_launches import after_the_last_launch, held_steps

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    list[int]: "SymInt[]",
    list[float]: "float[]",
}

Arguments = TypeVar("Arguments", bound=NamedTuple)
_Ending = tuple[Tensor | None, int]  # the workspace and the back end's number, which follow the arguments
_NO_ENDING: _Ending = None, 0


class Operation(Generic[Arguments]):
    """One function of the library, which writes into tensors that it is given.

    Args:
        name: Its name in the library, and in `torch.ops.attngen`.
        arguments: A named tuple of its arguments, in the order that the binding reads them. The first is a
            tensor or a list of them, and decides the device.
        function: Its name in the library, if that differs.
        writes: The fields that it writes.
        allocated: The written fields that are new where the flag `owns_out` is set. No graph has saved those.
        writes_caches: Whether those include caches, which a compiled graph must never copy.
        on_cpu: Does the same with the reference.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        *,
        function: str | None = None,
        writes: Sequence[str],
        allocated: Sequence[str] = (),
        writes_caches: bool = False,
        on_cpu: Callable[[Arguments], object],
    ) -> None:
        types = {field: _SCHEMA_TYPES[hint] for field, hint in get_type_hints(arguments).items()}
        self._name, self._function_name = name, function or name
        self._fields = tuple(types)
        self._named: Callable[..., Arguments] = arguments
        self._on_cpu = on_cpu
        self._tensor_positions = [i for i, kind in enumerate(types.values()) if kind.startswith("Tensor")]
        self._written_positions = [self._fields.index(field) for field in writes]
        given = [self._fields.index(field) for field in writes if field not in allocated]
        self._owns_out = self._fields.index("owns_out") if allocated else 0
        self._tensors_among, self._written_among, self._given_among = (  # by the number of values
            [[i for i in positions if i < count] for count in range(len(types) + 1)]
            for positions in (self._tensor_positions, self._written_positions, given)
        )
        self._has_lists = "Tensor[]" in types.values()
        self._function: Any = None  # the library's, once it has run
        self._torch_operator = self._define_torch_operator(types, writes, writes_caches)

    def run(
        self, values: tuple[Any, ...], workspace: Tensor | None = None, backend: str | None = None
    ) -> None:
        """Runs the operation wherever its tensors are. `values` is the named tuple, or a plain one.

        A plain one may end early, where the binding takes the rest to be absent.
        """
        ending = _NO_ENDING
        if workspace is not None or backend is not None:
            ending = workspace, library.backend_number(backend)
        if not is_dynamo_compiling():
            if type(first := values[0]) is list:
                first = first[0]
            on_gpu = type(first) is Tensor and first.is_cuda
            if (steps := held_steps()) is not None and not planning.active_planner():
                steps.append(_Held(self, values, ending, backend, on_gpu, is_grad_enabled()))
                return
            # The common call, an eager one on a GPU with no gradient to track, takes as few steps as it can.
            if on_gpu and self._function is not None and not operation.CHECK_VALUES:
                count, values = len(values), values + ending  # now a plain tuple, which is quicker to index
                for i in self._tensors_among[count] if is_grad_enabled() else ():
                    if values[i] is not None:
                        try:
                            if values[i].requires_grad:
                                break
                        except AttributeError:
                            if not _are_untracked(values[i]):
                                break
                else:
                    return self._launch(values, count)
                values = values[:count]
        self._route(self._named(*values), *ending)

    def _route(self, arguments: Arguments, workspace: Tensor | None, backend: int) -> None:
        tensors = [tensor for _, tensor in self._tensors(arguments, self._tensor_positions)]
        if not is_compiling() and (planner := planning.active_planner()):
            planner.add(self._function_name, self._flat(arguments), backend)
            return
        is_traced = is_compiling() or type(tensors[0]) is not Tensor or tensors[0].is_meta
        with torch.no_grad():
            (self._torch_operator if is_traced else self._execute)(*arguments, workspace, backend)
        if is_grad_enabled() and (tracked := [tensor for tensor in tensors if tensor.requires_grad]):
            for _, written in self._tensors(arguments, self._written_positions):
                gradients.forbid_backward(written, tracked)

    def _execute(self, *values: Any) -> None:
        *fields, workspace, backend = values
        arguments = self._named(*fields)
        first = self._first_tensor(arguments)
        if first.is_cpu:
            with torch.autocast("cpu", enabled=False):
                self._on_cpu(arguments)
            _increment_version(self._written(*fields))
            return
        self._load()
        self._launch((*arguments, workspace, backend), len(arguments))
        if operation.CHECK_VALUES and not operation.is_capturing(first.device):
            after_the_last_launch(partial(operation._wait_and_check, first.device))

    def _load(self) -> Any:
        if self._function is None:
            self._function = library.function(self._function_name)
        return self._function

    def _launch(self, values: tuple[Any, ...], count: int) -> None:
        """`values` are `count` arguments and an ending."""
        flat = self._flat(values) if self._has_lists else values
        try:
            self._function(*flat)
        except Reported as reported:
            bad_values.deliver(reported)
            with bad_values.mode(bad_values.Mode.DEFERS_BAD_VALUES):  # a handler took them
                self._function(*flat)
        positions = (self._given_among if self._owns_out and values[self._owns_out] else self._written_among)[
            count
        ]
        if not positions:
            return
        written = []
        for i in positions:
            if values[i] is not None:
                written.append(values[i])
        # So that a backward pass refuses a saved tensor that was written.
        _increment_version(_chained(written) if self._has_lists else written)

    def _tensors(self, arguments: Arguments, positions: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
        for position in positions:
            name, value = self._fields[position], arguments[position]
            if value is not None:
                for tensor in value if self._has_lists and isinstance(value, list) else [value]:
                    yield name, require_tensor(name, tensor)

    def _first_tensor(self, arguments: Arguments) -> Tensor:
        """The first tensor, after checking that all are on its device."""
        (first_name, first), *others = self._tensors(arguments, self._tensor_positions)
        if not (first.is_cuda or first.is_cpu):
            raise ValueError(f"{first_name} must be on a CUDA device or the CPU, got {first.device}")
        device = first.device
        for name, tensor in others:
            if tensor.device != device:
                raise ValueError(f"{name} must be on {device} like {first_name}, got {tensor.device}")
        return first

    def _flat(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The binding takes a list as its length and then its items."""
        if not self._has_lists:
            return arguments
        flat: list[object] = []
        for value in arguments:
            flat += [len(value), *value] if isinstance(value, list) else [value]
        return tuple(flat)

    def _written(self, *values: Any) -> list[Tensor]:
        arguments = self._named(*values[: len(self._fields)])
        return [tensor for _, tensor in self._tensors(arguments, self._written_positions)]

    def _pin_written_offsets(self, *values: Any) -> None:
        """Specialises a traced graph on the sizes that decide where a written view starts.

        Inductor takes a symbolic offset of such a view as 0, which would write `out[1]` over `out[0]`.
        """
        for tensor in self._written(*values):
            if isinstance(offset := tensor.storage_offset(), torch.SymInt):
                for size in offset.node.expr.free_symbols:
                    offset.node.shape_env.evaluate_expr(size)

    def _define_torch_operator(
        self, types: dict[str, str], writes: Sequence[str], writes_caches: bool
    ) -> Callable[..., None]:
        written = [*writes, "workspace"]
        types = {**types, "workspace": "Tensor?", "backend": "int"}
        parameters = ", ".join(
            f"{kind.replace('Tensor', f'Tensor(a{i}!)') if field in written else kind} {field}"
            for i, (field, kind) in enumerate(types.items())
        )
        definition = torch.library.custom_op(
            f"attngen::{self._name}",
            self._execute,
            mutates_args=written,
            schema=f"({parameters}) -> ()",
        )
        definition.register_fake(self._pin_written_offsets)
        if writes_caches:
            read_only = ", ".join(f"{kind} {field}" for field, kind in types.items())
            return cache_writes.define(self._name, parameters, read_only, self._execute, self._written)
        operator: Callable[..., None] = getattr(torch.ops.attngen, self._name).default
        return operator


@dataclass(slots=True)
class _Held:
    """A call that waits for its turn among several launches."""

    operation: Operation[Any]
    values: tuple[Any, ...]
    ending: _Ending
    backend: str | None
    on_gpu: bool
    tracks_gradients: bool

    def written(self) -> list[Tensor]:
        return self.operation._written(*self.values)

    def check(self) -> None:
        operation = self.operation
        if self.on_gpu:
            operation._load()(*operation._flat(self.values) + self.ending)
        else:
            operation._first_tensor(operation._named(*self.values))

    def run(self) -> None:
        self.operation.run(self.values, self.ending[0], self.backend)


def _chained(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _are_untracked(tensors: object) -> bool:
    """False too for what is no list of tensors, which the slower route refuses."""
    return type(tensors) is list and all(isinstance(x, Tensor) and not x.requires_grad for x in tensors)
