"""The linear layers of hybrid models. Each is a subclass of vLLM's own, in vLLM's registry of layers."""

import importlib

from vllm.model_executor.custom_op import PluggableLayer, maybe_get_oot_by_class

from attngen.integrations._serving.interface import fitting
from attngen.integrations.vllm.common import logger
from attngen_vllm import LINEAR_LAYERS, TESTED_WITH


def take_the_place_of(theirs: type) -> None:
    """Imports only this layer's module: those of other models may need packages that are absent."""
    name = theirs.__name__
    with fitting("vllm", TESTED_WITH):
        ours = getattr(importlib.import_module(f"{__name__}.{LINEAR_LAYERS[name]}"), name)
    if (registered := maybe_get_oot_by_class(theirs)) is theirs and issubclass(ours, theirs):
        PluggableLayer.register_oot(ours, name=name)
    elif registered is not ours:
        logger.warning_once("attngen does not serve %s, which is that of %s.", name, registered.__module__)
