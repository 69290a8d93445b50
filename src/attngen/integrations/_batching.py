"""Continuous batching: a pass has one row of all requests' new tokens, and a paged cache has their keys."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attngen.integrations._layouts import Ragged, Reach

_BOOKKEEPING = ("read_index", "write_index", "logits_indices", "logits_processor_args", "max_seqlen_k")


def keeping_attngen(switch: Callable[..., None]) -> Callable[..., None]:
    """Wraps the manager's choice of an implementation, which would refuse ours or replace it."""
    switch = getattr(switch, "__wrapped__", switch)

    @functools.wraps(switch)
    def keep_or_switch(manager: object, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation != "attngen":
            switch(manager, model, *args, **options)

    return keep_or_switch


def read_step(
    module: Any, key: Tensor, value: Tensor, q_offsets: Any, k_offsets: Any, others: dict[str, Any]
) -> tuple[Tensor, Tensor, Ragged]:
    """The requests' whole keys and values, and their layout. Takes the manager's keywords out of `others`."""
    if (cache := others.pop("cache", None)) is not None:  # up to 5.17, models leave the cache to attention
        stored = cache.update(key, value, module.layer_idx, others["read_index"], others["write_index"])
        key, value = (x.transpose(0, 1).unsqueeze(0) for x in stored)
    longest = others.pop("max_seqlen_q", None) or others.get("max_length_q")
    for name in _BOOKKEEPING:
        others.pop(name, None)
    window = _window(module)
    if isinstance(k_offsets, dict):  # later releases pick a layer's own
        k_offsets = k_offsets["full_attention" if window is None else "sliding_attention"]
    return key, value, Ragged(Reach(None if window is None else window - 1, 0), q_offsets, k_offsets, longest)


def _window(module: torch.nn.Module) -> int | None:
    """As the cache has it. There is no mask, and not every layer tells its attention of its window."""
    config: Any = module.config
    kinds = getattr(config, "layer_types", None)
    kind = None if kinds is None else kinds[module.layer_idx]
    if kind not in (None, "full_attention", "sliding_attention"):
        raise ValueError(f"attngen has no continuous batching for layers of the type {kind!r}")
    return None if kind == "full_attention" else getattr(config, "sliding_window", None)
