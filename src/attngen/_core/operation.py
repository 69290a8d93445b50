"""Routes a call of a declared operation to the library, the CPU reference, a traced graph or a plan."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _increment_version
from torch.compiler import is_compiling, is_dynamo_compiling

from attngen._core import bad_values, eager, gradients, library, planning, tracing
from attngen._core.arguments import Arguments, Signature
from attngen._core.declared import require_one_device
from attngen._core.errors import NoKernelError, Reported
from attngen._core.several_launches import (
    CHECKS_ONLY,
    DEFERS_BAD_VALUES,
    after_the_last_launch,
    held_steps,
    several_launches,
)
from attngen_families.operation import Operation

# Read once: a look into the environment would cost every call a microsecond.
CHECK_VALUES = os.environ.get("ATTNGEN_CHECK", "") not in ("", "0")

_REMEMBERED_FORMS = 256


@dataclass(slots=True)
class _Form:
    """What follows from the names of a call's arguments alone."""

    function: Callable[..., object]
    numbers: object
    written: tuple[tuple[str, str], ...]  # each with the argument that would be written in its place
    lists: frozenset[str]


class State:
    """Arguments that are the same in every call of an operation. Its tensors never move. It has no lists."""

    def __init__(self, operation: type[Operation], arguments: Arguments) -> None:
        self._operation, self.arguments = operation, arguments
        self.written = Signature(operation).written_tensors(arguments)

    @cached_property
    def converted(self) -> Arguments:
        """Converting tensors for the binding is most of the time of a call that has dozens."""
        return {
            name: library.converted(x) if isinstance(x, Tensor) else x for name, x in self.arguments.items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy converts its own tensors."""
        return State, (self._operation, self.arguments)


class Operator:
    """Runs an operation, which writes into tensors that it is given.

    `on_cpu` does the same with the reference. It gets the arguments that were given, by keyword.
    A backward pass through the results raises. `forward_only` may tell it why, as in "with page_table".
    """

    def __init__(
        self,
        operation: type[Operation],
        on_cpu: Callable[..., object],
        forward_only: Callable[[Arguments], str] = lambda _: gradients.ELSEWHERE,
    ) -> None:
        self._signature, self._on_cpu, self._forward_only = Signature(operation), on_cpu, forward_only
        self._first = self._signature.first
        self._form = lru_cache(_REMEMBERED_FORMS)(self._new_form)
        tracing.register(self._signature, self._execute)
        library.forget_on_reload(self._form.cache_clear)
        library.forget_on_reload(lambda: vars(self).pop("_launch_eagerly", None))

    @cached_property
    def _launch_eagerly(self) -> eager.Launcher:
        return eager.launcher(self._signature)

    def run(
        self,
        given: Arguments,
        workspace: Tensor | None = None,
        backend: str | None = None,
        new: Collection[str] = (),
    ) -> None:
        """Runs it wherever its tensors are.

        Args:
            given: Arguments by their declared names, or as the views that `eager` lists. Each costs time,
                even as None, and the others none.
            workspace: Scratch memory. By default torch's allocator lends it.
            backend: Forces the kernels of one back end.
            new: Results that were just allocated, and so are in no autograd graph.
        """
        number = 0 if backend is None else library.backend_number(backend)
        if is_dynamo_compiling():
            return self._route(eager.with_views_taken(given), workspace, number)
        if type(first := given[self._first]) is list:
            first = first[0]
        on_gpu, steps = type(first) is Tensor and first.is_cuda, held_steps()
        if on_gpu and steps is None and not CHECK_VALUES:
            try:
                if self._launch_eagerly(given, workspace, number, new):
                    return
            except Reported as reported:
                bad_values.deliver(reported)
                with bad_values.mode(bad_values.Mode.DEFERS_BAD_VALUES):  # a handler took them
                    return self.run(given, workspace, backend, new)
        given = eager.with_views_taken(given)
        if steps is not None and not planning.active_planner():
            return steps.append(_Held(self, given, workspace, backend, new, on_gpu, is_grad_enabled()))
        if on_gpu and not CHECK_VALUES:
            form = self._form(*given)
            values = _flat(given, form.lists) if form.lists else given.values()
            if not (is_grad_enabled() and _any_requires_grad(*values)):
                return self._launch(form, given, workspace, number, new)
        self._route(given, workspace, number)

    def run_with(self, state: State, given: Arguments, workspace: Tensor | None = None) -> None:
        """`run`, with the state's arguments too. No tensor of either may require a gradient."""
        first = given[self._first]
        if is_dynamo_compiling() or CHECK_VALUES or type(first) is not Tensor or not first.is_cuda:
            return self.run(given | state.arguments, workspace)
        given = given | state.converted
        call = _WithState(self, self._form(*given), given, workspace, state)
        if (steps := held_steps()) is None:
            call.run()
        else:
            steps.append(call)

    def run_after(
        self, earlier: "Operator", earlier_given: Arguments, given: Arguments, new: Collection[str] = ()
    ) -> None:
        """`earlier.run` and then `run`, as `several_launches` would have them, in less time. No lists."""
        first = given[self._first]
        if is_dynamo_compiling() or CHECK_VALUES or type(first) is not Tensor or not first.is_cuda:
            return _run_both(earlier, earlier_given, self, given, new)
        is_tracked = is_grad_enabled() and _any_requires_grad(*earlier_given.values(), *given.values())
        if is_tracked or held_steps() is not None:
            return _run_both(earlier, earlier_given, self, given, new)
        earlier_form, form = earlier._form(*earlier_given), self._form(*given)
        set_mode = library.function("set_mode")
        outer = set_mode(CHECKS_ONLY)
        try:
            form.function(form.numbers, *given.values(), None, 0)
            set_mode(outer)
            earlier._launch(earlier_form, earlier_given, None, 0, new)
            set_mode(outer or DEFERS_BAD_VALUES)
            self._launch(form, given, None, 0, new)
        finally:
            set_mode(outer)

    def has_kernels(self, given: Arguments, sm: int, device: int) -> bool:
        """Plans a call on tensors without memory. Unlike `explain`, it also does so under torch.compile."""
        form = self._form(*given)
        try:
            planning.plan(self._signature.function, [form.numbers, *_flat(given, form.lists)], 0, sm, device)
        except NoKernelError:
            return False
        return True

    def require_tensors(self, given: Arguments) -> None:
        """Refuses anything else in the place of one."""
        self._signature.given_tensors(given)

    def _route(self, given: Arguments, workspace: Tensor | None, backend: int) -> None:
        tensors = [tensor for _, tensor in self._signature.given_tensors(given)]
        if not is_compiling() and (planner := planning.active_planner()):
            form = self._form(*given)
            planner.add(self._signature.function, [form.numbers, *_flat(given, form.lists)], backend)
            return
        is_traced = is_compiling() or type(tensors[0]) is not Tensor or tensors[0].is_meta
        with torch.no_grad():
            if is_traced:
                tracing.add_to_graph(self._signature, given, workspace, backend)
            else:
                self._execute(given, workspace, backend)
        if is_grad_enabled() and (tracked := [tensor for tensor in tensors if tensor.requires_grad]):
            for written in self._signature.written_tensors(given):
                gradients.forbid_backward(written, tracked, self._forward_only(given))

    def _execute(self, given: Arguments, workspace: Tensor | None, backend: int) -> None:
        first = self._first_tensor(given)
        if first.is_cpu:
            with torch.autocast("cpu", enabled=False):
                self._on_cpu(**given)
            _increment_version(self._signature.written_tensors(given))
            return
        self._launch(self._form(*given), given, workspace, backend, ())
        if CHECK_VALUES and not is_capturing(first.device):
            after_the_last_launch(partial(_wait_and_check, first.device))

    def _first_tensor(self, given: Arguments) -> Tensor:
        """After checking that all are on its device."""
        (name, first), *_ = tensors = self._signature.given_tensors(given)
        if not (first.is_cuda or first.is_cpu):
            raise ValueError(f"{name} must be on a CUDA device or the CPU, got {first.device}")
        require_one_device(tensors)
        return first

    def _launch(
        self, form: _Form, given: Arguments, workspace: Tensor | None, backend: int, new: Collection[str]
    ) -> None:
        values = _flat(given, form.lists) if form.lists else given.values()
        try:
            form.function(form.numbers, *values, workspace, backend)
        except Reported as reported:
            bad_values.deliver(reported)
            with bad_values.mode(bad_values.Mode.DEFERS_BAD_VALUES):  # a handler took them
                form.function(form.numbers, *values, workspace, backend)
        written: list[Tensor] = []
        for name, unless in form.written:
            if (value := given[name]) is None or name in new or (unless and given[unless] is not None):
                continue
            if name in form.lists:
                written += value
            else:
                written.append(value)
        if written:  # so that a backward pass refuses a saved tensor that was written
            _increment_version(written)

    def _new_form(self, *names: str) -> _Form:
        signature = self._signature
        return _Form(
            library.function(signature.function),
            library.numbers([signature.numbers[name] for name in names]),
            written=tuple(
                (name, unless if unless in names else "")
                for name, unless in signature.unless.items()
                if name in names
            ),
            lists=signature.lists.intersection(names),
        )


@dataclass(slots=True)
class _Held:
    """A call that waits for its turn among several launches."""

    operator: Operator
    given: Arguments
    workspace: Tensor | None
    backend: str | None
    new: Collection[str]
    on_gpu: bool
    tracks_gradients: bool

    def written(self) -> list[Tensor]:
        return self.operator._signature.written_tensors(self.given)

    def check(self) -> None:
        if self.on_gpu:
            form = self.operator._form(*self.given)
            values = _flat(self.given, form.lists) if form.lists else self.given.values()
            form.function(form.numbers, *values, self.workspace, library.backend_number(self.backend))
        else:
            self.operator._first_tensor(self.given)

    def run(self) -> None:
        self.operator.run(self.given, self.workspace, self.backend, self.new)


@dataclass(slots=True)
class _WithState:
    """A call on a GPU, in which the state's tensors are converted."""

    operator: Operator
    form: _Form
    given: Arguments
    workspace: Tensor | None
    state: State
    on_gpu = True
    tracks_gradients = False

    def written(self) -> list[Tensor]:
        return self.operator._signature.written_tensors(self.given | self.state.arguments)

    def check(self) -> None:
        self.form.function(self.form.numbers, *self.given.values(), self.workspace, 0)

    def run(self) -> None:
        self.operator._launch(self.form, self.given, self.workspace, 0, self.state.arguments)
        if self.state.written:
            _increment_version(self.state.written)


@several_launches
def _run_both(
    earlier: Operator, earlier_given: Arguments, operator: Operator, given: Arguments, new: Collection[str]
) -> None:
    earlier.run(earlier_given, new=new)
    operator.run(given, new=new)


def _flat(given: Arguments, lists: Collection[str]) -> list[Any]:
    """The binding takes a list as its length and then its items."""
    flat = []
    for name, value in given.items():
        flat += [len(value), *value] if name in lists else [value]
    return flat


def _wait_and_check(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()
    bad_values.check(wait=False)


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
