"""Drives linear layers and their builder directly, in an engine that has two drafts a step.

It is for layers that have no small model, for settings that would each take an engine, and for rare batches.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tests.integrations.engines.vllm.inside import watching
from tests.integrations.engines.vllm.inside.layer_batch import DEVICE, UNBUILT_SM, assert_close, ints, normal
from torch.nn.functional import conv1d, normalize, pad, silu
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.attention.backend import CommonAttentionMetadata

import attngen
from attngen.integrations._serving import planning
from attngen.integrations.vllm import steps

HEADS, SIZE, WIDTH, SLOTS_EACH = 2, 128, 256, 3
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def on(device):
    return check if DEVICE.type == device else lambda function: function


def new_layer(config, kind, *args, **options):
    with DEVICE:
        layer = kind(
            *args, prefix=f"check.{len(config.compilation_config.static_forward_context)}.x", **options
        )
    for name, weight in layer.named_parameters():
        weight.normal_(0, WIDTH**-0.5 if "proj" in name else 0.5)
        if name == "A":
            weight.uniform_(-0.1, -0.01)
    return layer


def mamba(config, state_size=SIZE, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_heads": 4, "conv_kernel_size": 4}
    configs = {"model_config": config.model_config, "cache_config": config.cache_config}
    biases = {"use_conv_bias": True, "use_bias": False}
    return new_layer(config, MambaMixer2, ssm_state_size=state_size, **sizes, **biases, **configs, **options)


class Steps:
    """Some requests in one layer, whose slots are all NaN at first."""

    def __init__(self, config, layer, requests):
        self.config, self.layer = config, layer
        spec = layer.get_kv_cache_spec(config)
        self.table = torch.arange(1, 1 + requests * SLOTS_EACH, dtype=torch.int32).view(requests, -1)
        pages = 1 + self.table.numel(), 1, 1, spec.page_size_bytes
        layer.bind_kv_cache(torch.full(pages, -1, dtype=torch.int8, device=DEVICE))
        with mock.patch.object(config.cache_config, "enable_prefix_caching", False):
            self.builder = layer.get_attn_backend().get_builder_cls()(spec, [layer.prefix], config, DEVICE)

    def inputs(self, begins, ends, accepted=None):
        """A request decodes if it has a count in `accepted`."""
        counts = ints(ends) - ints(begins)
        offsets, accepted = pad(counts.cumsum(0).int(), (1, 0)), ints(accepted or [0] * len(ends))
        step = CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=ints(ends).to(DEVICE),
            num_reqs=len(ends),
            num_actual_tokens=int(counts.sum()),
            max_query_len=int(counts.max()),
            max_seq_len=max(ends),
            block_table_tensor=self.table.to(DEVICE),
            slot_mapping=None,
        )
        return step, accepted.clamp(min=1).to(DEVICE), torch.where(accepted > 0, counts - 1, -1)

    def context(self, inputs):
        return set_forward_context({self.layer.prefix: self.builder.build(0, *inputs)}, self.config)

    def mix(self, projected, begins, ends, accepted=None):
        """Mamba-2 between its projections, for each request."""
        rows = [x[begin:end] for x, begin, end in zip(projected, begins, ends, strict=True)]
        out = rows[0].new_empty(sum(map(len, rows)), WIDTH)
        with self.context(self.inputs(begins, ends, accepted)):
            self.layer.conv_ssm_forward(torch.cat(rows), out)
        return out.split(list(map(len, rows)))


def projections(layer, *lengths):
    return [normal(length, len(layer.in_proj.weight)) for length in lengths]


def assert_drafts_and_prompts_may_alternate(config):
    requests = Steps(config, mamba(config), 5)
    projected = projections(requests.layer, *[40] * 5)
    whole = requests.mix(projected, [0] * 5, [40] * 5)
    for pool in requests.layer.kv_cache:
        pool.fill_(torch.nan)
    for begins, ends, accepted in (
        ((0, 0, 0, 0, 0), (9, 9, 9, 1, 20), None),
        ((9, 9, 9, 1, 20), (12, 12, 12, 2, 23), (1, 0, 1, 0, 1)),
        ((11, 12, 12, 2, 21), (12, 15, 15, 30, 24), (2, 1, 3, 0, 1)),
    ):
        for found, expected, begin in zip(
            requests.mix(projected, begins, ends, accepted), whole, begins, strict=True
        ):
            scale = expected.float().std()
            assert_close(found / scale / 4, expected[begin : begin + len(found)].float() / scale / 4)
    assert all(pool[0].isnan().all() for pool in requests.layer.kv_cache)


@check
def dtypes_and_layouts_of_states(config):
    for layout, conv, state in (
        ("SD", "auto", "float32"),
        ("DS", "float32", "bfloat16"),
        ("DS", "auto", "float16"),
    ):
        with (
            mock.patch.object(mamba_utils, "get_conv_state_layout", lambda layout=layout: layout),
            mock.patch.multiple(config.cache_config, mamba_cache_dtype=conv, mamba_ssm_cache_dtype=state),
        ):
            assert_drafts_and_prompts_may_alternate(config)


@check
def batch_invariance(config):
    with mock.patch("vllm.envs.VLLM_BATCH_INVARIANT", True):
        requests = Steps(config, mamba(config), 2)
        with (
            mock.patch.object(config.cache_config, "mamba_ssm_cache_dtype", "bfloat16"),
            pytest.raises(ValueError, match="--mamba-ssm-cache-dtype float32"),
        ):
            mamba(config)
    cut = requests.layer.get_prefill_chunk_alignment()
    assert cut == requests.layer.get_cache_checkpoint_alignment() == 64
    if DEVICE.type == "cuda":  # the reference has no chunks, and keeps more than a state's bits within a call
        projected = projections(requests.layer, 2 * cut + 2, 100)
        whole, _ = requests.mix(projected, (0, 0), (2 * cut + 2, 100))
        for begin, end in ((0, cut), (cut, 2 * cut), (2 * cut, 2 * cut + 2)):
            assert requests.mix(projected, (begin, 0), (end, 3))[0].equal(whole[begin:end]), f"{begin=}"


@on("cuda")
def no_waiting(config):
    requests = Steps(config, mamba(config), 2)
    requests.mix(projections(requests.layer, 9, 9), (0, 0), (9, 9))
    inputs, x = requests.inputs((9, 9), (12, 99), (1, 0)), normal(93, WIDTH)
    inputs[0].mamba_prefill_checkpoints = {1: (64, int(requests.table[1, 1]))}
    torch.cuda.set_sync_debug_mode("error")
    try:
        with requests.context(inputs):
            requests.layer(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def bounded_delta_rule(layer, x, gate, beta, norm_gate):
    """Kimi Delta Attention for one request, with a lower bound of -3."""
    x = silu(conv1d(pad(x.float().T, (3, 0)), layer.conv1d.weight.float(), groups=x.shape[1])).T
    q, k, v = x.reshape(len(x), 3, HEADS, SIZE).unbind(1)
    q, k = normalize(q, dim=-1) * SIZE**-0.5, normalize(k, dim=-1)
    gate = (gate.float() + layer.dt_bias).view_as(q) * layer.A_log.exp().view(HEADS, 1)
    state, rows = x.new_zeros(HEADS, SIZE, SIZE), []
    for t in range(len(x)):
        state = state * (-3 * gate[t].sigmoid()).exp()[:, None]
        change = beta[t].float().sigmoid()[:, None, None] * (v[t, ..., None] - state @ k[t, ..., None])
        state = state + change * k[t, :, None]
        rows.append((state @ q[t, ..., None])[..., 0])
    normed = torch.rms_norm(torch.stack(rows), (SIZE,), layer.o_norm.weight.float(), layer.o_norm.eps)
    return layer.o_proj((normed.flatten(1) * norm_gate.float().sigmoid()).bfloat16())[0].float()


def assert_is_bounded_delta_rule(config, kind, sizes, project):
    sizes = SimpleNamespace(hidden_size=WIDTH, hidden_act="silu", rms_norm_eps=1e-5, **sizes)
    with (to_warm := JitWarmupRegistry(config)).activate():
        layer = new_layer(config, kind, sizes, config)
    assert not len(to_warm)
    requests, x = Steps(config, layer, 1), normal(23, WIDTH)
    expected = bounded_delta_rule(layer, *project(layer, x))
    for begin, end, accepted in ((0, 20, None), (20, 23, [1]), (22, 23, [2])):
        with requests.context(requests.inputs([begin], [end], accepted)):
            assert_close(layer(x[begin:end], None), expected[begin:end])
    assert watching.calls["delta_rule"][layer.prefix] == 3


@on("cpu")  # on a GPU, these two layers import FlashKDA, which may be absent
def kimi_k3(config):
    from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

    def project(layer, x):
        columns = (3 * WIDTH, WIDTH, SIZE, HEADS, layer.in_proj_padding)
        qkv, norm_gate, gate, beta, _ = layer.in_proj_qkvgfab(x)[0].split(columns, -1)
        return qkv, layer.f_b_proj(gate)[0], beta, norm_gate

    sizes = {"head_dim": SIZE, "num_heads": HEADS, "short_conv_kernel_size": 4}
    sizes |= {"gate_lower_bound": -3.0, "use_full_rank_gate": True}
    assert_is_bounded_delta_rule(config, KimiK3DeltaAttention, {"linear_attn_config": sizes}, project)


@on("cpu")
def glm(config):
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention

    def project(layer, x):
        qkv, beta, gate, norm_gate = layer.in_proj_qkvbfg_a(x)[0].split((3 * WIDTH, HEADS, SIZE, SIZE), -1)
        return qkv, layer.f_b_proj(gate)[0], beta, layer.g_b_proj(norm_gate)[0]

    sizes = {"head_dim": SIZE, "num_heads": HEADS, "conv_kernel_dim": 4, "lower_bound": -3.0}
    sizes = {f"linear_{name}": size for name, size in sizes.items()}
    assert_is_bounded_delta_rule(config, Glm5NextLinearAttention, sizes, project)


def is_vllm_s(layer):
    names = ("conv_ssm_forward", "get_attn_backend", "get_cache_checkpoint_alignment")
    return all(getattr(layer, name).__func__ is getattr(MambaMixer2, name) for name in names)


@check
def layers_that_keep_vllm_s_kernels(config):
    change, cache = mock.patch.object, config.cache_config
    for logged, setting, options in (
        ("attngen_linear is false", change(config, "additional_config", {"attngen_linear": False}), {}),
        ("8 bits", change(cache, "mamba_ssm_cache_dtype", "int8"), {}),
        ("--use-replayssm", change(cache, "use_replayssm", True), {}),
        ("stochastically", change(config.mamba_config, "enable_stochastic_rounding", True), {}),
        ("gdn_prefill_backend", change(config, "additional_config", {"gdn_prefill_backend": "triton"}), {}),
        ("VLLM_GDN_DECODE_KERNEL", mock.patch.dict(os.environ, VLLM_GDN_DECODE_KERNEL="triton"), {}),
        ("has no gelu", contextlib.nullcontext(), {"activation": "gelu"}),
        ("512", contextlib.nullcontext(), {"state_size": 512}),
    ):
        with setting:
            assert is_vllm_s(mamba(config, **options)), logged
        assert "keeps vLLM's kernels" in watching.notes[-1] and logged in watching.notes[-1]
    with change(config.attention_config, "backend", None):
        assert is_vllm_s(mamba(config))
    with (
        change(config, "additional_config", {"attngen_linear": "no"}),
        pytest.raises(ValueError, match="true or"),
    ):
        mamba(config)


@check
def a_missing_kernel_stops_the_engine(config):
    with (
        mock.patch.object(planning, "sm_of", lambda device: UNBUILT_SM),
        mock.patch.dict(steps._planned, clear=True),
        pytest.raises(attngen.NoKernelError, match=r"(?s)gen-kernels.*attngen_linear"),
    ):
        mamba(config)
