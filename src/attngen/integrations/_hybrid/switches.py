"""Puts a switch before each function and gated norm of a hybrid model's module, as there is no registry."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from attngen.integrations._hybrid.functions import CONVOLUTIONS, MIXERS
from attngen.integrations._hybrid.norms import NORMS
from attngen.integrations._hybrid.scope import is_served

_is_hybrid: dict[type, bool] = {}
_switched: set[object] = set()
_lock = threading.Lock()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def install(model_class: type) -> bool:
    """Whether the class is a hybrid model's. torch.compile runs this while it traces."""
    if model_class not in _is_hybrid:
        with _lock:
            names = [base.__module__ for base in model_class.__mro__]
            modules = {sys.modules[name] for name in names if name.startswith("transformers.models.")}
            hybrids = [module for module in modules if not MIXERS.keys().isdisjoint(vars(module))]
            for module in hybrids:
                _install_in(module)
            _is_hybrid[model_class] = bool(hybrids)
    return _is_hybrid[model_class]


def _install_in(module: ModuleType) -> None:
    for name, ours in (MIXERS | CONVOLUTIONS).items():
        if (function := getattr(module, name, None)) is None or function in _switched:
            continue
        # With the `kernels` package these are objects, which their layers and their pickles refer to.
        holder, attribute = (function, "forward") if isinstance(function, torch.nn.Module) else (module, name)
        theirs = getattr(holder, attribute)
        _require_known_parameters(name, theirs, ours)
        setattr(holder, attribute, _switch(theirs, ours))
        _switched.add(getattr(module, name))
    for name, ours in NORMS.items():
        if (norm := getattr(module, name, None)) is not None and norm not in _switched:
            norm.forward = _norm_switch(norm.forward, ours)
            _switched.add(norm)


def _require_known_parameters(name: str, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """A new one would be an option that is ignored."""
    found, known = (
        [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        for function in (theirs, ours)
    )
    if found != known[: len(found)]:
        raise RuntimeError(
            f"attngen does not fit this release of Transformers: {name} takes ({', '.join(found)}), not "
            f"({', '.join(known)}). It is tested with 5.17 and 5.27."
        )


def _switch(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **options: Any) -> Any:
        result = ours(*args, **options) if is_served(*args, *options.values()) else None
        return theirs(*args, **options) if result is None else result

    return functools.update_wrapper(either, theirs, updated=())


def _norm_switch(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def forward(norm: Any, *args: Any, **options: Any) -> Any:
        result = ours(norm, *args, **options) if is_served(norm.weight, *args, *options.values()) else None
        return theirs(norm, *args, **options) if result is None else result

    return forward
