"""What SGLang's DeepSeek-V4 and MiniMax-M3 need in order to run without compiled packages."""

import os
import sys
from unittest import mock

import torch
from tests.integrations.engines import states


class _NoExperts(torch.nn.Module):
    def __init__(self, *args, **keywords):
        super().__init__()


def _plain_layer(layer, positions, hidden_states, forward_batch, **unused):
    """With the checkpoint's hyper-connections, all streams hold the same."""
    x = hidden_states[:, 0].contiguous()
    x = x + layer.self_attn(x=layer.input_layernorm(x), positions=positions, forward_batch=forward_batch)
    return x[:, None].repeat(1, hidden_states.shape[1], 1), None, None, None


def _refuse_to_plan_with_memory():
    """On a GPU, such a call would run instead."""
    from attngen._core.operation import Operator
    from attngen._core.planning import active_planner

    run = Operator.run

    def checked(operator, given, *args, **options):
        assert not active_planner() or given[operator._first].is_meta, operator._first
        run(operator, given, *args, **options)

    Operator.run = checked


def adjust_deepseek_v4():
    sys.modules["sglang.kernels.ops.layernorm.mhc_mega"] = mock.Mock()  # which imports DeepGEMM on a GPU
    from sglang.kernels.ops.layernorm import mhc
    from sglang.srt.models import deepseek_v2, deepseek_v4, deepseek_v4_nextn

    deepseek_v2.DeepseekV2MoE = _NoExperts
    for module in (deepseek_v4, deepseek_v4_nextn):  # on CUDA the residual is in kernels of its own
        module._is_cuda, module.DeepseekV4DecoderLayer = False, deepseek_v4.DeepseekV4PlatformDecoderLayer
    deepseek_v4.DeepseekV4DecoderLayer.forward = _plain_layer
    deepseek_v4.DeepseekV4DecoderLayer.hc_post = lambda layer, x, *mixes: x
    mhc.hc_broadcast = lambda x, streams: x[:, None].repeat(1, streams, 1)
    for model in (deepseek_v4.DeepseekV4Model, deepseek_v4_nextn.DeepseekV4ModelNextN):
        model.hc_head = lambda self, x, *weights: x[:, 0].contiguous()
    for name in ("precompile_kernels_after_loading", "_prewarm_mhc_kernels"):
        setattr(deepseek_v4.DeepseekV4ForCausalLM, name, lambda *args, **options: None)
    if not torch.cuda.is_available():
        torch.cpu.empty_cache = lambda: None
        states.check_from_now_on()
        _refuse_to_plan_with_memory()


def _layers_side_by_side(model, input_ids, positions, forward_batch, *args, **unused):
    x, given = model.embed_tokens(input_ids), {"positions": positions, "forward_batch": forward_batch}
    results = [layer.self_attn(x=layer.input_layernorm(x), **given) for layer in model.layers]
    total = torch.stack([x, *results]).sum(0)
    return model.norm(total), total


def adjust_deepseek_v41():
    adjust_deepseek_v4()
    from sglang.srt.models import deepseek_v4

    deepseek_v4.DeepseekV4Model.forward = _layers_side_by_side


def adjust_minimax_m3():
    from sglang.srt.models import minimax_m3

    minimax_m3._is_cuda = False  # so its norms and RoPE take PyTorch's operators


def adjust():
    """For the model that the case names in a variable, which SGLang's workers inherit."""
    if kind := os.environ.get("SPARSE_MODEL"):
        globals()[f"adjust_{kind}"]()
