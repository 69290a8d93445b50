"""Takes part in SGLang's start-up. Its registry of linear back ends is only for other platforms."""

from collections.abc import Callable
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from attngen.integrations._serving.interface import fitting
from attngen_sglang import TESTED_WITH

_AFTER_LOADING = ModelRunner.maybe_precompile_model_kernels_after_loading


def wrap(function: Callable[..., Any], hook: Callable[..., Any]) -> None:
    """From now on, a call of `function` is `hook(function, ...)`."""
    HookRegistry.register(f"{function.__module__}.{function.__qualname__}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()


def decide_after_loading() -> None:
    wrap(_AFTER_LOADING, _after_loading)


def _after_loading(precompile: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    if runner.is_draft_worker or not mambaish_config(runner.model_config):
        precompile(runner)
        return
    with fitting("sglang", TESTED_WITH):
        from attngen.integrations.sglang.linear.choice import decide
    decide(precompile, runner)
