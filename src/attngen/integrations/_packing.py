"""Finds packed sequences in `position_ids`, which many models never show to their masks or their layers."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

_KEYWORD = "attngen_position_ids"


def starts(positions: Tensor) -> Tensor:
    """Marks the tokens that begin a further sequence. In a packed row, all others count on by one."""
    restarts = positions[:, 1:] == 0
    is_packed = (restarts | (positions.diff() == 1)).all(1, keepdim=True)
    return pad(restarts & is_packed, (1, 0))


def call_model(model: PreTrainedModel, *args: Any, **options: Any) -> Any:
    """Calls a model, and adds its `position_ids` to the keywords that it hands on to its attention."""
    options.pop(_KEYWORD, None)  # those of a model around this one
    if model.config._attn_implementation == "attngen" and model._supports_attention_backend:
        given = by_name(model, args) | options
        positions = given.get("position_ids")
        # Cross attention cannot be told from an encoder's own, and must not be split.
        is_alone = all(given.get(name) is None for name in ("attention_mask", "encoder_hidden_states"))
        if is_alone and isinstance(positions, Tensor) and model.base_model is model:
            options[_KEYWORD] = positions
    return super(PreTrainedModel, model).__call__(*args, **options)


def by_name(model: PreTrainedModel, args: tuple[Any, ...]) -> dict[str, Any]:
    if len(args) < 2:  # the tokens
        return {}
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return dict(zip(names, args, strict=False))
