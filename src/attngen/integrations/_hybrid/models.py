"""Wraps methods of `PreTrainedModel`, so that a hybrid model's linear layers follow its attention."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from attngen.integrations import _packing
from attngen.integrations._hybrid import scope, switches


def call_model(model: PreTrainedModel, *args: Any, **options: Any) -> Any:
    is_chosen = model.config._attn_implementation == "attngen"
    if not (switches.install(type(model)) if is_chosen else scope.current.is_active):
        return _packing.call_model(model, *args, **options)
    packing = None
    if is_chosen and model.base_model is model:
        given = {model.main_input_name: args[0]} if args else {}
        packing = scope.packing_in(given | _packing.by_name(model, args) | options)
    return scope.call_within(is_chosen, packing, _packing.call_model, (model, *args), options)


def installing_early(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps the choice of an implementation. A `device_map` keeps each norm's `forward` as it finds it."""
    choose = getattr(choose, "__wrapped__", choose)

    @functools.wraps(choose)
    def choose_and_install(model: PreTrainedModel, *args: Any, **options: Any) -> str:
        if (chosen := choose(model, *args, **options)) == "attngen":
            switches.install(type(model))
        return chosen

    return choose_and_install
