"""The drop-ins for linear attention on the CPU path: results, refusals, and added launches."""

import inspect
from functools import partial

import pytest
import torch
from tests.integrations.linear.drop_in_cases import (
    CASES,
    CHANNELS,
    HEADS,
    K,
    V,
    broadcast,
    conv_weights,
    delta_inputs,
    ints,
    mamba_inputs,
    randn,
)
from torch.utils._python_dispatch import TorchDispatchMode

from attngen import linear
from attngen.compat import causal_conv1d, fla, mamba_ssm


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    torch.manual_seed(0)
    CASES[name]("cpu")


def calls():
    """A small, valid call of each function. Keywords replace its arguments."""
    gdn, kda = (dict(zip(("q", "k", "v", "g", "beta"), delta_inputs(1, 3, c), strict=True)) for c in (0, 1))
    x, dt, a, b, c, d, bias = mamba_inputs(1, 3)
    wide_dt, wide_a, wide_bias = broadcast(dt[0], a, bias)
    step = {"state": torch.zeros(3, HEADS, V, K), "x": x[0], "dt": wide_dt, "A": wide_a, "B": b[0], "C": c[0]}
    conv, norm = (
        {"x": randn(1, 3, CHANNELS).mT, "weight": conv_weights()[0]},
        {"x": x, "weight": d[0], "bias": None},
    )
    prompts = {"x": conv["x"][0], "bias": None, "query_start_loc": ints([0, 3])}
    return {
        "chunk_gdn": partial(fla.chunk_gated_delta_rule, **gdn),
        "recurrent_gdn": partial(fla.fused_recurrent_gated_delta_rule, **gdn),
        "chunk_kda": partial(fla.chunk_kda, **kda),
        "recurrent_kda": partial(fla.fused_recurrent_kda, **kda),
        "scan": partial(mamba_ssm.mamba_chunk_scan_combined, x=x, dt=dt, A=a, B=b, C=c, chunk_size=64),
        "step": partial(mamba_ssm.selective_state_update, **step, D=d, dt_bias=wide_bias),
        "vllm_step": partial(mamba_ssm.vllm_selective_state_update, **step, D=d, dt_bias=wide_bias),
        "conv": partial(causal_conv1d.causal_conv1d_fn, **conv),
        "update": partial(causal_conv1d.causal_conv1d_update, **conv, conv_state=randn(1, CHANNELS, 3)),
        "vllm_conv": partial(
            causal_conv1d.vllm_causal_conv1d_fn, **conv | prompts, conv_states=randn(1, CHANNELS, 3)
        ),
        "fla_norm": partial(fla.rms_norm_gated, **norm, g=x),
        "mamba_norm": partial(mamba_ssm.rmsnorm_fn, **norm),
    }


@pytest.mark.parametrize("name", calls())
def test_keywords_at_their_defaults_are_taken(name):
    call = calls()[name]
    defaults = {p.name: p.default for p in inspect.signature(call).parameters.values()}
    result = call(**defaults)
    assert (result[0] if isinstance(result, tuple) else result).dtype == torch.bfloat16


SOME = torch.zeros(HEADS)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("chunk_gdn", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("chunk_gdn", {"head_first": True}, TypeError, "head_first"),
        ("chunk_gdn", {"A_log": SOME}, ValueError, "A_log needs use_gate_in_kernel"),
        ("chunk_gdn", {"use_gate_in_kernel": True}, ValueError, "needs A_log"),
        ("chunk_gdn", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        (
            "chunk_gdn",
            {"g": randn(1, 3, HEADS, K)},
            ValueError,
            r"g must have shape \[batch, tokens, heads\]",
        ),
        ("chunk_gdn", {"initial_state": torch.zeros(1, HEADS, V, K)}, ValueError, "state_v_first=False"),
        ("chunk_gdn", {"q": randn(2, 3, 2, K), "cu_seqlens": ints([0, 3])}, ValueError, "a batch of 1"),
        ("recurrent_gdn", {"gv": randn(1, 3, HEADS, V)}, NotImplementedError, "gv"),
        ("recurrent_gdn", {"beta": randn(1, 3, HEADS, V)}, NotImplementedError, "beta"),
        ("chunk_kda", {"return_intermediate_states": True}, NotImplementedError, "return_intermediate"),
        ("chunk_kda", {"lower_bound": -5.0}, ValueError, "lower_bound needs"),
        (
            "recurrent_kda",
            {"use_gate_in_kernel": True, "A_log": SOME, "dt_bias": SOME},
            ValueError,
            "dt_bias",
        ),
        ("scan", {"return_varlen_states": True}, ValueError, "needs cu_seqlens"),
        ("scan", {"cu_seqlens": ints([0, 1, 3])}, ValueError, "seq_idx"),
        ("scan", {"seq_idx": ints([0, 0, 1])}, ValueError, "seq_idx must have shape"),
        ("step", {"A": -torch.rand(HEADS, V, K)}, NotImplementedError, "A that differs within a head"),
        ("step", {"dt": randn(3, HEADS, V)}, NotImplementedError, "dt that differs within a head"),
        ("step", {"state": torch.zeros(3, V, K)}, NotImplementedError, "Mamba-1"),
        ("vllm_step", {"enable_stochastic_rounding": True}, NotImplementedError, "stochastic_rounding"),
        ("vllm_step", {"num_accepted_tokens": ints([1] * 3)}, ValueError, "need state_batch_indices"),
        ("conv", {"activation": "gelu"}, NotImplementedError, "activation"),
        ("conv", {"final_states_out": randn(1, CHANNELS, 3)}, ValueError, "needs return_final_states"),
        ("conv", {"initial_states": randn(1, CHANNELS, 4)}, ValueError, "initial_states must have shape"),
        ("conv", {"seq_idx": ints([[0, 0, 1]]), "return_final_states": True}, ValueError, "seq_idx"),
        ("update", {"cache_seqlens": ints([1])}, NotImplementedError, "cache_seqlens"),
        ("vllm_conv", {"pad_slot_id": 0}, NotImplementedError, "pad_slot_id"),
        ("fla_norm", {"residual": SOME}, NotImplementedError, "residual"),
        ("fla_norm", {"activation": "gelu"}, ValueError, "activation"),
        ("mamba_norm", {"bias": SOME}, NotImplementedError, "bias"),
    ],
)
def test_refusals(name, options, error, message):
    with pytest.raises(error, match=message):
        calls()[name](**options)


def test_a_refused_update_leaves_the_older_columns_too():
    state = randn(1, CHANNELS, 4)
    before = state.clone()
    with pytest.raises(ValueError, match="bias"):
        calls()["update"](conv_state=state, bias=SOME)
    assert torch.equal(state, before)


class Launches(TorchDispatchMode):
    """Torch's operations that would launch or wait: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.names.append(operation.__name__.split(".")[0])
        return operation(*args, **kwargs or {})


STATES = {"output_final_state": True, "initial_state": torch.zeros(1, HEADS, V, K).mT}
RAW = {
    "use_gate_in_kernel": True,
    "A_log": SOME,
    "dt_bias": torch.zeros(HEADS * K),
    "cu_seqlens": ints([0, 3]),
}


@pytest.mark.parametrize(
    ("name", "options", "added"),
    [
        ("chunk_gdn", {"output_final_state": True}, []),
        ("recurrent_gdn", STATES, []),
        ("recurrent_gdn", {"initial_state": torch.zeros(1, HEADS, K, V)}, ["clone"]),
        ("chunk_kda", STATES | RAW, []),
        ("scan", {"initial_states": torch.zeros(1, HEADS, V, K), "return_final_states": True}, []),
        ("step", {}, []),
        ("step", {"state_batch_indices": ints([2, 1, -1])}, ["ge"]),
        ("vllm_step", {"state_batch_indices": ints([2, 1, 0])}, []),
        ("conv", {"return_final_states": True}, []),
        ("update", {}, []),
        ("vllm_conv", {}, []),
        ("fla_norm", {}, []),
    ],
)
def test_what_is_added_to_the_native_call(name, options, added, monkeypatch):
    call, native = calls()[name], []

    def record(*args, **given):
        native.append(given)
        return torch.empty_like(args[0] if args else given.get("v", given.get("x")))

    for function in ("delta_rule", "mamba2", "causal_conv", "gated_norm"):
        monkeypatch.setattr(linear, function, record)
    with Launches() as launches:
        call(**options)
    assert (launches.names, len(native)) == (added, 1)


def test_inputs_that_the_kernels_could_not_read_are_copied(monkeypatch):
    seen = {}
    monkeypatch.setattr(linear, "delta_rule", lambda **given: seen.update(given))
    q, k = randn(3 * 2 * K + 1)[1:].view(1, 3, 2, K), randn(1, 3, 2, K + 1)[..., :K]
    calls()["chunk_gdn"](q=q, k=k, g=torch.zeros(1, 3, HEADS, dtype=torch.float16))
    assert all(seen[name].is_contiguous() and seen[name].data_ptr() % 16 == 0 for name in "qk")
    assert torch.equal(seen["q"], q) and torch.equal(seen["k"], k) and seen["gate"].dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("chunk_kda", STATES | RAW),
        ("scan", {"seq_idx": ints([[0, 1, 1]]), "return_final_states": True}),
        ("step", {"state_batch_indices": ints([2, 1, -1])}),
    ],
)
def test_they_compile_whole(name, options):
    results = []
    for prepare in (partial(torch.compile, fullgraph=True, backend="aot_eager"), lambda function: function):
        torch.manual_seed(0)
        call = calls()[name]
        results.append((prepare(call.func)(**call.keywords | options), call.keywords))
    torch.testing.assert_close(*results)
