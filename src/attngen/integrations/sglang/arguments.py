"""Takes part in SGLang's resolution of its arguments: opens the gates that list back ends, and refuses."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase
from sglang.srt.runtime_context import get_platform
from sglang.srt.server_args import ServerArgs

from attngen.integrations._serving.candidates import leaves_enough_keys
from attngen.integrations._serving.interface import require_members
from attngen_sglang import NAME

logger = logging.getLogger(__name__)
ResolutionStep = Callable[[ServerArgs], None]

# SGLang admits only some of its own back ends to these, for their sinks, chunks, windows or head size.
_GATED_MODELS = ("GptOss", "Llama4", "Gemma4", "Exaone")
# These leave a mask of their own in the batch, for some of SGLang's back ends.
_UNSERVED_MODELS = ("MossVL",)
# These gather a sharded prefix themselves, and merge the ranks' results.
_SHARDED_MODELS = ("DeepseekV2", "DeepseekV3", "KimiK25")
_WITH_DRAFT_MODEL = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
_MINIMAX_PAGE_SIZE = 128  # a block of keys

_SERVED_VALUES = {
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "page_size": (None, *(2**power for power in range(13))),
    "speculative_algorithm": (None, "NGRAM", *_WITH_DRAFT_MODEL),
    "dllm_algorithm": (None,),
    "dcp_size": (1, 2, 4, 8, 16),
    "attn_cp_size": (1,),
}
_UNSERVED_SWITCHES = [
    "enable_decoder_swa_bounded_replay",
    "enable_dsa_fp4_indexer",
    "enable_encoder_swa_bounded_replay",
    "enable_fp4_indexer",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_mis",
    "enable_multi_layer_eagle",
    "enable_nvidia_megakernel",
    "enable_prefill_cp",
    "enable_return_indexer_topk",
    "enable_two_batch_overlap",
    "enable_unified_memory",
]
require_members(ServerArgs, " ".join([*_SERVED_VALUES, *_UNSERVED_SWITCHES]))


def adjust_to_model(arguments: ServerArgs, step: ResolutionStep) -> None:
    config = model_config_of(arguments).hf_config
    if config.architectures[0].startswith(_GATED_MODELS):
        _run_as_triton(arguments, step)
    else:
        step(arguments)
    if is_deepseek_v4(config) and arguments.attention_backend == NAME:  # SGLang has named its own
        declare_resolution(arguments, NAME, attention_backend=NAME)
    if _is_v41(config) and arguments.enable_decoder_swa_bounded_replay is None:  # it would turn itself on
        declare_resolution(arguments, NAME, enable_decoder_swa_bounded_replay=False)
    if is_minimax_sparse(config) and resolved_view(arguments).page_size is None:
        declare_resolution(arguments, NAME, page_size=_MINIMAX_PAGE_SIZE)

    view = resolved_view(arguments)
    is_deterministic = view.enable_deterministic_inference or view.rl_on_policy_target is not None
    if is_deterministic and not _is_invariant_to_cuts(model_config_of(arguments), view):
        logger.warning("attngen: chunked prefill and the radix cache are off for deterministic inference.")
        declare_resolution(arguments, NAME, chunked_prefill_size=-1, disable_radix_cache=True)
    is_asked_for = (Phase.PREFILL, "backend") in arguments._cuda_graph_config_locked
    is_unbroken = config.architectures[0].startswith("FalconH1")  # graphs would hold its Mamba-2 layers
    if (_is_sparse(config) or view.dcp_size > 1 or is_unbroken) and not is_asked_for:
        graphs = with_phase(view.cuda_graph_config, Phase.PREFILL, backend=Backend.DISABLED)
        declare_resolution(arguments, NAME, cuda_graph_config=graphs)


def _is_v41(config: Any) -> bool:
    return bool(config.model_type == "deepseek_v41")


def _is_sparse(config: Any) -> bool:
    return bool(is_deepseek_dsa(config) or is_deepseek_v4(config) or is_minimax_sparse(config))


def _is_invariant_to_cuts(model: Any, view: Any) -> bool:
    """Whether a token's bits can be made independent of where its prompt is cut."""
    if mambaish_config(model):
        return False  # a linear layer's chunks start where its call does
    if model.attention_arch == AttentionArch.MLA:
        return True  # prompts are absorbed, as decodes are
    # The kernel's steps over the keys begin where a tile's first window or chunk does.
    is_local = model.sliding_window_size is not None or model.attention_chunk_size is not None
    return model.is_generation and not is_local and (view.device != "cuda" or get_platform().is_sm90)


def allow_paged_trees(arguments: ServerArgs, step: ResolutionStep) -> None:
    if (resolved_view(arguments).speculative_algorithm or "").upper() in _WITH_DRAFT_MODEL:
        _run_as_triton(arguments, step)
    else:
        step(arguments)


def _run_as_triton(arguments: ServerArgs, step: ResolutionStep) -> None:
    """Passes a check against a list that a plug-in cannot add to. Triton's back end is on all of them."""
    fields = [f"{role}attention_backend" for role in ("", "prefill_", "decode_")]
    ours = [field for field in fields if getattr(resolved_view(arguments), field) == NAME]
    declare_resolution(arguments, NAME, **dict.fromkeys(ours, "triton"))
    step(arguments)
    declare_resolution(arguments, NAME, **dict.fromkeys(ours, NAME))


def refuse_unserved(arguments: ServerArgs, step: ResolutionStep) -> None:
    step(arguments)
    view = resolved_view(arguments)
    unserved = [_flag(name) for name in _UNSERVED_SWITCHES if getattr(view, name)]
    for name, served in _SERVED_VALUES.items():
        if (value := getattr(view, name)) not in served:
            unserved.append(f"{_flag(name)} {value}")
    if view.cuda_graph_config.prefill.backend == Backend.FULL:
        unserved.append("--cuda-graph-backend-prefill full")
    unserved += _unserved_for_model(model_config_of(arguments), view)
    if unserved:
        raise ValueError(f"The attention back end attngen does not serve {'; '.join(unserved)}.")


def _unserved_for_model(model: Any, view: Any) -> list[str]:
    architecture = model.hf_config.architectures[0]
    found = {architecture: architecture.startswith(_UNSERVED_MODELS)}
    if model.attention_arch == AttentionArch.MLA:
        found["--kv-cache-dtype fp8_e5m2 with MLA"] = view.kv_cache_dtype == "fp8_e5m2"
    if is_deepseek_v4(model.hf_config):
        has_spans = getattr(model.hf_config, "vision_n_layers", 0) > 0 and not _is_v41(model.hf_config)
        found["DeepSeek-V4 with images"] = has_spans
        found["fewer candidates than picks"] = not leaves_enough_keys(model.hf_config)
    if is_minimax_sparse(model.hf_config):
        found["MiniMax-M3 in NVFP4"] = view.quantization == "minimax_m3_nvfp4"
        found["--enable-deterministic-inference with MiniMax-M3"] = view.enable_deterministic_inference
    if model.is_encoder_decoder:
        found["--page-size above 1 with cross attention"] = (view.page_size or 1) > 1
    is_sparse, has_drafts = _is_sparse(model.hf_config), view.speculative_algorithm is not None
    backends = {*attention_backends_of(view), view.speculative_draft_attention_backend or NAME}
    plain_runs_only = {
        "a second attention back end": backends != {NAME},
        "--cuda-graph-backend-prefill": view.cuda_graph_config.prefill.backend != Backend.DISABLED,
    }
    if is_sparse:
        shares_choices = getattr(model.hf_text_config, "index_share_for_mtp_iteration", False)
        options = plain_runs_only | {
            "--speculative-eagle-topk above 1": has_drafts and (view.speculative_eagle_topk or 1) > 1,
            "index_share_for_mtp_iteration": has_drafts and shares_choices,
        }
        found |= {f"{name} with sparse attention": is_set for name, is_set in options.items()}
    if view.dcp_size > 1:
        options = plain_runs_only | {
            architecture: is_sparse or not architecture.startswith(_SHARDED_MODELS),
            "--speculative-algorithm": has_drafts,
            "--enable-deterministic-inference": view.enable_deterministic_inference,
            "--disable-chunked-prefix-cache": view.disable_chunked_prefix_cache,
        }
        found |= {f"{name} with --dcp-size": is_set for name, is_set in options.items()}
    return [name for name, is_set in found.items() if is_set]


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
