"""Has the write to the cache normalise and rotate the heads of Qwen3."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from attngen.integrations._serving.fusion import Preparation, has_known_forward, split_projection
from attngen_sglang import NAME, TESTED_WITH

KEYWORD = "unprepared_at"  # the positions of a call whose heads are as they were projected
PREPARATIONS: "WeakKeyDictionary[object, Preparation]" = WeakKeyDictionary()  # by layer
_KNOWN = {f"sglang.srt.models.{name}Attention.forward" for name in ("qwen3.Qwen3", "qwen3_moe.Qwen3Moe")}


def preparation_of(caller: Any, runner: Any) -> Preparation | None:
    """None unless the caller's `forward` does just what `take_over` gives it, on this back end alone."""
    phases = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
    if runner.is_draft_worker or phases != {NAME} or get_exec().deterministic.rl_on_policy_target is not None:
        return None
    is_known = has_known_forward(caller, _KNOWN, "sglang", TESTED_WITH)
    return Preparation.of(caller, RotaryEmbedding, RMSNorm) if is_known else None


def take_over(caller: Any, preparation: Preparation) -> None:
    PREPARATIONS[caller.attn] = preparation
    caller.forward = partial(_forward, caller)


def _forward(module: Any, positions: Tensor, hidden_states: Tensor, forward_batch: ForwardBatch) -> Any:
    if not len(positions):  # a rank without requests
        return type(module).forward(module, positions, hidden_states, forward_batch)
    q, k, v = split_projection(module, hidden_states)
    return module.o_proj(module.attn(q.flatten(1), k, v, forward_batch, **{KEYWORD: positions}))[0]
