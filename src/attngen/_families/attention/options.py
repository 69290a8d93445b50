"""The options of attention that stand for several of the operation's arguments."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._families.attention.mask import mask_arguments
from attngen._families.attention.sage_scales import require_true_scores, sage_arguments
from attngen._families.attention.variant import variant_arguments
from attngen_families.attention.attention import Layout

Window = tuple[int | None, int | None]
Factors = float | tuple[float | None, float | None]
Softmax = Literal["lse", "stats"]
Backend = Literal["blackwell", "hopper", "portable"]

_NEVER_NONE = ("causal", "batch_invariant")
_SEEDS = 1 << 62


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
    if "dropout" in arguments and arguments["dropout"] and "dropout_seed" not in arguments:
        arguments["dropout_seed"] = new_seed(require_tensor("q", arguments["q"]).device)
    return arguments


def new_seed(device: torch.device) -> Tensor:
    """It is drawn on the device, so a graph's replays differ, and checkpointing draws the same again."""
    return torch.randint(_SEEDS, (1,), device=device)


def unpacked(q: Any, k: Any, v: Any, layout: int, packed_kv_heads: int) -> tuple[Tensor, ...]:
    """Views of Q, K and V. A packed tensor stands in the place of its first part."""
    if layout == Layout.CONTIGUOUS_Q_KV:
        return q, *k.unbind(-3)
    if layout != Layout.PACKED_QKV:
        return q, k, v
    return tuple(
        q.tensor_split([-2 * packed_kv_heads, -packed_kv_heads], -2) if packed_kv_heads else q.unbind(-3)
    )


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
