"""Models whose attention modules choose their own back end. Each gets a subclass of vLLM's module."""

import importlib
from typing import Any

from attngen.integrations._serving.interface import fitting
from attngen_vllm import TESTED_WITH


def new_layer(module: str, theirs: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """For the `__new__` of `theirs`. Other models' modules are not imported: they may need more packages."""
    with fitting("vllm", TESTED_WITH):
        ours = importlib.import_module(f"{__name__}.{module}").Attention
    layer = object.__new__(ours)
    if not isinstance(layer, theirs):  # or Python calls this itself
        ours.__init__(layer, *args, **keywords)
    return layer
