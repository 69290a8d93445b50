"""Small random hybrid models against Transformers' own code, in float32 on the CPU path."""

import functools
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from tests.integrations.linear import hybrid_models
from tests.integrations.linear.hybrid_models import (
    CONFIGS,
    MAIN_KINDS,
    calls_of,
    counted_calls,
    linear_layers,
    logits_in_pieces,
)
from tests.support.small_models import after_left_padding, eager_logits, inputs, on_attngen

import attngen.integrations.transformers
from attngen.integrations._hybrid import functions, norms, switches

assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)


@functools.cache
def pair(kind):
    eager = hybrid_models.build(kind)
    return eager, on_attngen(eager)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("form", ["plain", "left", "right"])
@torch.no_grad()
def test_one_pass(kind, form):
    (eager, ours), given = pair(kind), inputs(form, 21)
    with counted_calls(ours) as counts:
        found, expected = (after_left_padding(model(**given).logits, given) for model in (ours, eager))
    assert_close(found, expected)
    assert counts == calls_of(ours, 1)


@pytest.mark.parametrize("kind", CONFIGS)
def test_step_by_step(kind):
    (eager, ours), given, lengths = pair(kind), inputs("left", 21), [15, 1, 1, 3, 1]
    with counted_calls(ours) as counts:
        found, expected = (logits_in_pieces(model, given, lengths) for model in (ours, eager))
    assert_close(found, expected)
    assert counts == calls_of(ours, len(lengths))


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generation(kind, options):
    options = options | {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    results = [model.generate(**inputs("left", 9), **options) for model in pair(kind)]
    assert_close(*((result.sequences, result.logits) for result in results))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_drafts_are_rolled_back(kind):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this Transformers keeps no states for drafts")
    ids, (eager, ours) = torch.arange(2, 128).repeat(2)[None, :130], pair(kind)  # any token has a successor
    expected = eager.generate(ids, max_new_tokens=4)
    assert torch.equal(ours.generate(ids, max_new_tokens=4, prompt_lookup_num_tokens=2), expected)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("stated_by", ["position_ids", "cu_seq_lens_q", "seq_idx", "a cache too"])
@torch.no_grad()
def test_packed_sequences_stay_apart(kind, stated_by):
    (eager, ours), given = pair(kind), inputs("packed", 12)
    starts = given["position_ids"] == 0
    offsets = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])]).int()
    more = {
        "cu_seq_lens_q": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "seq_idx": {"seq_idx": starts.cumsum(1).int() - 1},
        "a cache too": {"use_cache": True},
    }
    assert_close(ours(**given | more.get(stated_by, {})).logits, eager_logits(eager, given))


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_layers_that_need_gradients_keep_transformers_code(kind):
    gradients = []
    for model in pair(kind):
        first = next(iter(linear_layers(model).values()))
        outputs = []
        with (
            counted_calls(model) as counts,
            first.register_forward_hook(lambda *x, o=outputs: o.append(x[2])),
        ):
            model(**inputs("plain", 9))
        assert not counts
        gradients.append(torch.autograd.grad(outputs[0].square().sum(), list(first.parameters())))
    assert_close(*gradients, atol=0, rtol=0)


@torch.no_grad()
def test_a_model_that_is_loaded_with_attngen_and_a_device_map():
    """A device map wraps each module's `forward` as it is at that time. No other test uses this class."""
    attngen.integrations.transformers.register()
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 2}
    config = transformers.Mamba2Config(vocab_size=128, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attngen").eval()
    for module in model.modules():
        module.forward = module.forward
    with counted_calls(model) as counts:
        model(**inputs("plain", 5))
    assert counts == calls_of(model, 1)


def test_a_frozen_model_needs_no_no_grad():
    ours = on_attngen(pair("nemotron_h")[0]).requires_grad_(False)
    with counted_calls(ours) as counts:
        ours(**inputs("plain", 5))
    assert counts == calls_of(ours, 1)


@torch.no_grad()
def test_other_models_are_not_affected():
    (eager, ours), given = pair("qwen3_5_text"), inputs("plain", 5)
    switched_back = on_attngen(eager)
    switched_back.set_attn_implementation("eager")
    unpickled = pickle.loads(pickle.dumps(eager))

    def run_others(*_):
        with counted_calls(eager) as counts, ThreadPoolExecutor(1) as threads:
            for model in (eager, switched_back, unpickled):
                model(**given)
            threads.submit(torch.no_grad()(layer), torch.randn(1, 3, 64)).result()
        assert not counts
        raise KeyboardInterrupt

    layer = next(iter(linear_layers(eager).values()))
    with ours.model.layers[1].register_forward_pre_hook(run_others), pytest.raises(KeyboardInterrupt):
        ours(**given)
    with counted_calls(eager) as counts:
        layer(torch.randn(1, 3, 64))
    assert not counts


@torch.no_grad()
def test_a_compiled_model_has_the_operators():
    (eager, ours), given, operators = pair("qwen3_5_text"), inputs("packed", 6), []

    def backend(graph, _):
        operators.extend(node.args[0] for node in graph.graph.nodes if "attngen" in str(node.target))
        return graph

    assert_close(
        torch.compile(ours, fullgraph=True, backend=backend)(**given).logits, eager_logits(eager, given)
    )
    for name in ("causal_conv", "delta_rule", "gated_norm"):
        assert sum(name in operator for operator in operators) == 2


def test_every_hybrid_model_has_known_functions_and_norms():
    """By their sources, which are read faster than imported."""
    replaced = "chunk_gated_delta_rule|fused_recurrent_gated_delta_rule|chunk_kda|fused_recurrent_kda"
    decorated = re.compile(rf'with_fallback\(\s*"(?:{replaced}|mamba_chunk_scan_combined)".*?def (\w+)', re.S)
    found = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "causal_conv1d_fn" in (text := path.read_text(encoding="utf-8")) and decorated.search(text):
            found.add(path.parent.name)
            assert set(decorated.findall(text)) <= functions.MIXERS.keys(), path
            assert set(re.findall(r"= \(?\s*(\w+RMSNormGated)\(", text)) & norms.NORMS.keys(), path
    assert found >= {"qwen3_next", "glm5_next", "bamba", "zamba2"}


def test_a_function_with_a_new_parameter_is_refused():
    module = SimpleNamespace(causal_conv1d_fn=lambda hidden_states, weight, bias, activation, stride: None)
    with pytest.raises(RuntimeError, match=r"causal_conv1d_fn takes \(.*stride\)"):
        switches._install_in(module)
