"""Decides who serves the linear layers, once the model is loaded and before its pool is sized."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.attention_registry import attn_backend_wrapper
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear.utils import pp_spec_stable_rows_enabled
from sglang.srt.layers.attention.qsa.config import is_qwen_qsa
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import conv_window_dedup_enabled
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import attention_backends, get_exec, get_memory
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import is_blackwell

from attngen.integrations._serving.interface import require_members
from attngen.integrations._serving.planning import require_kernels
from attngen.integrations.sglang.linear.backend import DeltaRuleBackend, HybridBackend, Mamba2Backend
from attngen.integrations.sglang.linear.hooks import wrap
from attngen.integrations.sglang.linear.model import LinearModel
from attngen_sglang import NAME

logger = logging.getLogger(__name__)

# The arguments that name SGLang's kernels for linear layers, with their defaults.
_NAMING = {
    "linear_attn_backend": "triton",
    "linear_attn_decode_backend": None,
    "linear_attn_prefill_backend": None,
    "linear_attn_verify_backend": None,
    "mamba_backend": "triton",
}
_UNSERVED_SWITCHES = [
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
    "enable_mamba_cache_stochastic_rounding",
]
require_members(ServerArgs, " ".join([*_NAMING, *_UNSERVED_SWITCHES]))

# Where these hold, SGLang keeps drafts in forms that only its own kernels write.
_COMPACT_DRAFTS = KVCacheConfigurator._linear_lossless_verify_enabled, conv_window_dedup_enabled


def decide(precompile: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    model = LinearModel(runner)
    if reason := _reason_to_decline(runner, model):
        logger.warning("attngen: the linear layers keep SGLang's kernels, because %s.", reason)
        wrap(attn_backend_wrapper, _beside_sglangs)
        precompile(runner)
        return
    logger.info(
        "attngen: serving %d linear layers, in place of the kernels that SGLang names.", len(model.layers)
    )
    model.take_over_norms()
    wrap(attn_backend_wrapper, partial(_beside_ours, runner, model))
    for question in _COMPACT_DRAFTS:
        wrap(question, lambda *args: False)
    if not model.is_mamba2:  # whose models would tune the Triton kernels of their mixers here
        precompile(runner)


def _reason_to_decline(runner: ModelRunner, model: LinearModel) -> str | None:
    config, given = runner.model_config.hf_config, runner.server_args  # without what SGLang has derived
    typed = {word.partition("=")[0] for word in sys.argv}  # nothing else shows a default that is spelled out
    reasons = {
        f"{_flag(name)} names them": getattr(given, name) != default or _flag(name) in typed
        for name, default in _NAMING.items()
    }
    reasons |= {f"of {_flag(name)}": getattr(get_exec().mamba, name) for name in _UNSERVED_SWITCHES}
    reasons |= {
        "of --enable-page-major-kv-layout": get_memory().enable_page_major_kv_layout,
        # Nemotron-H would call its mixers outside the graph, for which no step has been built.
        "of --cuda-graph-backend-decode breakable": model.is_mamba2
        and check_cuda_graph_backend(Phase.DECODE, Backend.BREAKABLE),
        "of SGLANG_ENABLE_PP_SPEC": pp_spec_stable_rows_enabled(),
        "of gdn_round_beta_to_input_dtype": getattr(config, "gdn_round_beta_to_input_dtype", False),
        "another attention back end has a phase": set(attention_backends()) != {NAME},
        "attngen does not serve those of this model": not model.layers
        or runner.model_config.attention_arch == AttentionArch.SSM
        or is_qwen_qsa(config)
        or config.architectures[0].startswith("Qwen4"),  # it has further states, which SGLang's code moves
    }
    if found := [reason for reason, applies in reasons.items() if applies]:
        return found[0]
    device = torch.device(runner.device)
    try:
        model.plan(lambda purpose, *args, **options: require_kernels(purpose, device, *args, **options))
    except ValueError as error:  # a kernel that is only missing stops SGLang, with the command that builds it
        return str(error).rstrip(".")
    return None


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _beside_ours(
    target: ModelRunner, model: LinearModel, sglangs: Callable[..., Any], runner: ModelRunner, attention: Any
) -> Any:
    if runner is not target:  # a draft model, in which SGLang has no linear layers
        return _beside_sglangs(sglangs, runner, attention)
    backend = (Mamba2Backend if model.is_mamba2 else DeltaRuleBackend)(runner, model, attention)
    return HybridBackend(attention, backend, model.config.full_attention_layer_ids)


def _beside_sglangs(sglangs: Callable[..., Any], runner: ModelRunner, attention: Any) -> Any:
    names = runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    if is_blackwell():  # there it admits a fixed list of back ends, which has Triton's
        posed = ["triton" if name == NAME else name for name in names]
        runner.prefill_attention_backend_str, runner.decode_attention_backend_str = posed
    hybrid = sglangs(runner, attention)
    runner.prefill_attention_backend_str, runner.decode_attention_backend_str = names
    if type(hybrid) is not HybridLinearAttnBackend:
        return hybrid
    return HybridBackend(hybrid.full_attn_backend, hybrid.linear_attn_backend, hybrid.full_attn_layers)
