"""SGLang's entry point, which adds the name `attngen` to its attention back ends.

SGLang loads it whichever back end is chosen. It lies outside `attngen`, so that the package is imported only
once that name is.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

NAME = "attngen"
TESTED_WITH = "1.0"

# Steps of SGLang's resolution of its arguments, and the functions that wrap them.
_WRAPPED_STEPS = {
    "handle_model_specific_adjustments": "adjust_to_model",
    "handle_speculative_decoding": "allow_paged_trees",
    "handle_model_capability_adjustments": "refuse_unserved",
}


def register() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import ServerArgs, add_attention_backend_choices

    # First, so that with another release the flag still leads to the error that names the mismatch.
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(partial(_call, "backend", "create"))

    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.vision import QKV_BACKEND_IMPL
    from sglang.srt.plugins.hook_registry import HookRegistry

    choices.add_draft_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    # Where the radix cache cannot be deterministic, `adjust_to_model` turns it off.
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)
    for step, wrapper in _WRAPPED_STEPS.items():
        register_resolution_hook(step)(partial(_wrap_if_chosen, wrapper))

    (flag,) = ServerArgs.__annotations__["mm_attention_backend"].__metadata__
    flag.choices.append(NAME)
    QKV_BACKEND_IMPL[NAME] = partial(_call, "vision", "VisionAttention")
    # Hooks on the model's runner would import it into every process, so they wait for the arguments.
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publishing)


def _after_publishing(context: object, *args: object, role: str, **options: object) -> None:
    from sglang.srt.runtime_context import attention_backends

    if role == "scheduler" and NAME in attention_backends():
        _call("linear.hooks", "decide_after_loading")


def _wrap_if_chosen(wrapper: str, arguments: Any, step: Callable[[Any], None]) -> None:
    roles = ("", "prefill_", "decode_", "speculative_draft_")
    if any(getattr(arguments, f"{role}attention_backend") == NAME for role in roles):
        _call("arguments", wrapper, arguments, step)
    else:
        step(arguments)


def _call(module: str, function: str, /, *args: Any, **options: Any) -> Any:
    from attngen.integrations._serving.interface import fitting

    with fitting("sglang", TESTED_WITH):
        found = getattr(import_module(f"attngen.integrations.sglang.{module}"), function)
    return found(*args, **options)
