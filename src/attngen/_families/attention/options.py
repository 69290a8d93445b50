"""The options of attention that stand for several of the operation's arguments."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from attngen._core.arguments import Arguments
from attngen._families.attention.mask import mask_arguments
from attngen._families.attention.sage_scales import require_true_scores, sage_arguments
from attngen._families.attention.variant import variant_arguments

Window = tuple[int | None, int | None]
Factors = float | tuple[float | None, float | None]
Softmax = Literal["lse", "stats"]
Backend = Literal["blackwell", "hopper", "portable"]

_NEVER_NONE = ("causal", "batch_invariant")


def add_options(arguments: Arguments, options: Mapping[str, Any]) -> Arguments:
    """Adds those that are given, under the names that the operation declares."""
    for name, value in options.items():
        if value is None and name not in _NEVER_NONE:
            continue
        if name in _TAKEN_APART:
            arguments.update(_TAKEN_APART[name](value))
        else:
            arguments[name] = value
    if "sage" in options and (sage := options["sage"]) is not None:
        require_true_scores(sage, options.get("softcap"), options.get("sinks"), options.get("variant"))
    return arguments


def window_sides(window: Window) -> Window:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {window!r}")
    return window


def _window_arguments(window: Window) -> Arguments:
    left, right = window_sides(window)
    return {"window_left": left, "window_right": right}


def _skip_arguments(factors: Factors) -> Arguments:
    pair = factors if isinstance(factors, (tuple, list)) else (factors, factors)
    if len(pair) != 2:
        raise ValueError(f"skip_softmax must be a factor or a pair (prefill, decode), got {factors!r}")
    return {"skip_prefill_factor": pair[0], "skip_decode_factor": pair[1]}


_TAKEN_APART: dict[str, Callable[[Any], Arguments]] = {
    "window": _window_arguments,
    "mask": mask_arguments,
    "sage": sage_arguments,
    "variant": variant_arguments,
    "skip_softmax": _skip_arguments,
}
