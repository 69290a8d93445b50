"""Makes one call of several operations: it is refused as a whole, before anything is written.

While a function marked `several_launches` runs, its operations are only held. When it returns, all are
checked, an earlier call's report is raised, and they run in order. So whatever in that function reads an
operation's result, or writes a tensor of the caller's, goes through `later`. Making views and allocating need
not. A marked function that another calls joins that one, and so returns before its operations have run.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.compiler import is_compiling

from attngen._core import bad_values, library, planning
from attngen._core.bad_values import Mode

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Action = Callable[[], object]
WHOLE, DEFERS_BAD_VALUES, CHECKS_ONLY = map(int, Mode)


class Step(Protocol):
    @property
    def on_gpu(self) -> bool: ...

    @property
    def tracks_gradients(self) -> bool: ...

    def written(self) -> Sequence[Tensor]: ...

    def check(self) -> object: ...

    def run(self) -> object: ...


class _Later(NamedTuple):
    run: _Action
    check: _Action
    tensors: tuple[Tensor, ...]
    tracks_gradients: bool
    on_gpu: bool

    def written(self) -> Sequence[Tensor]:
        return self.tensors


_held: ContextVar[list[Step] | None] = ContextVar("held", default=None)
_endings: ContextVar[list[_Action] | None] = ContextVar("endings", default=None)
held_steps = _held.get  # the list to add a step to, or None if it is to run at once


def several_launches(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """In a traced graph and in a plan, the function runs as it is written."""

    @functools.wraps(function)
    def one_call(*args: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if is_compiling() or held_steps() is not None or planning.active_planner():
            return function(*args, **options)
        compiler = set_eval_frame(None)  # a part that was compiled apart would not wait for its turn
        try:
            steps: list[Step] = []
            token = _held.set(steps)
            try:
                result = function(*args, **options)
            finally:
                _held.reset(token)
            _run(steps)
            return result
        finally:
            set_eval_frame(compiler)

    return one_call


def later(work: _Action, *written: Tensor, check: _Action | None = None) -> None:
    """Does `work` in its turn among the held operations.

    Args:
        work: What to do. Operations that it calls run at once, and were not checked with the others.
        *written: The tensors that it changes, if the caller of the whole may have given them.
        check: On a GPU, raises what `work` would. Operations that it calls are checked and not launched.
    """
    if is_compiling() or (steps := held_steps()) is None:
        work()
    else:
        on_gpu = check is not None and any(tensor.is_cuda for tensor in written)
        steps.append(_Later(work, check or _nothing, written, is_grad_enabled(), on_gpu))


@contextmanager
def reports_deferred(tensor: Tensor) -> Iterator[None]:
    """For a call whose operations must run as they come, and in which only the last writes a caller's tensor.

    An earlier call's report is raised now, and none between them.
    """
    if is_compiling() or type(tensor) is not Tensor or not tensor.is_cuda:
        yield
        return
    if _endings.get() is None:  # else it is a part of a larger call, which has done so
        bad_values.check(wait=False)
    with bad_values.mode(Mode.DEFERS_BAD_VALUES):
        yield


def after_the_last_launch(action: _Action) -> None:
    if (endings := _endings.get()) is None:
        action()
    else:
        endings[:] = [action]


def _run(steps: list[Step]) -> None:
    endings: list[_Action] = []
    token, tracks_gradients = _endings.set(endings), is_grad_enabled()
    try:
        for step in steps:
            if step.on_gpu:
                _check_and_launch(steps)
                break
        else:
            _run_or_undo(steps)
    finally:
        _endings.reset(token)
        _track_gradients(tracks_gradients)
    for action in endings:
        after_the_last_launch(action)


def _check_and_launch(steps: list[Step]) -> None:
    set_mode = library.function("set_mode")
    outer = set_mode(CHECKS_ONLY)
    try:
        # A leading operation checks itself, and raises any report, as it would alone.
        leader = None if type(steps[0]) is _Later else steps.pop(0)
        for step in steps:
            step.check()
        if leader is not None:
            set_mode(outer)
            _take(leader)
        elif outer == WHOLE:
            bad_values.check(wait=False)
        set_mode(outer or DEFERS_BAD_VALUES)
        for step in steps:
            _take(step)
    finally:
        set_mode(outer)


def _run_or_undo(steps: list[Step]) -> None:
    """The reference finds a bad value only as it computes, so what earlier steps wrote is put back."""
    saved: list[tuple[Tensor, Tensor]] = []
    try:
        for step in steps:
            if step is not steps[-1]:
                saved += [(tensor, tensor.clone()) for tensor in _restorable(step.written())]
            _take(step)
    except Exception:
        for tensor, contents in reversed(saved):
            tensor.copy_(contents)
        raise


def _restorable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views that autograd does not watch, of a dtype that torch can copy. A broadcast one is refused."""
    real = [tensor.data for tensor in tensors if type(tensor) is Tensor and tensor.is_cpu]
    real = [tensor for tensor in real if tensor.is_contiguous() or 0 not in tensor.stride()]
    return [tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor for tensor in real]


def _take(step: Step) -> None:
    _track_gradients(step.tracks_gradients)
    step.run()


def _track_gradients(wanted: bool) -> None:
    if wanted != is_grad_enabled():  # asking is several times as quick as setting
        torch._C._set_grad_enabled(wanted)


def _nothing() -> None:
    pass
