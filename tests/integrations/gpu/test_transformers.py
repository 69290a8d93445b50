"""Small random Transformers models in bfloat16.

Against the model in float32, attngen may be at most twice as far off as eager attention in bfloat16.
"""

import copy
import functools
import itertools
import warnings

import pytest
import torch

KINDS = ["llama", "gemma2", "gpt_oss"]


@pytest.fixture
def small_models(device):
    from tests.support import small_models  # here, so that other tests don't wait for Transformers

    return small_models


@pytest.fixture
def models(small_models, device):
    return functools.partial(_models, small_models, device)


@functools.cache
def _models(small_models, device, kind):
    """On attngen, eager, and eager in float32; all with the same weights."""
    model = small_models.decoder(kind) if kind in KINDS else getattr(small_models, kind)()
    eager = model.to(device, torch.bfloat16)
    return small_models.on_attngen(eager), eager, copy.deepcopy(eager).float()


def assert_as_accurate(found, eager, exact):
    error, baseline = ((logits.float() - exact).norm(dim=-1) for logits in (found, eager))
    assert error.mean() <= 2 * baseline.mean()
    assert error.max() <= 2 * baseline.max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["plain", "left", "right", "gaps", "packed", "own mask"])
def test_a_forward_pass_with_grad_enabled(device, small_models, models, kind, form):
    given = small_models.inputs(form, 150, device)
    real = given.get("attention_mask", given["input_ids"]).bool()
    compared = real if form in ("left", "gaps") else slice(None)  # their padding may see no key
    ours, *others = models(kind)
    results = [ours(**given).logits, *(small_models.eager_logits(model, given) for model in others)]
    assert_as_accurate(*(logits[compared] for logits in results))


@pytest.mark.parametrize("graphs", [False, True])
def test_continuous_batching(device, small_models, models, graphs):
    """Rounding may tip a choice, so a token may miss the best by the error allowed in both logits."""
    ours, eager, exact = models("gemma2")
    prompts = [small_models.inputs("plain", length)["input_ids"][0].tolist() for length in (40, 3, 12)]
    results = small_models.batch_tokens(ours, prompts, 8, use_cuda_graph=graphs)
    for prompt, tokens in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + tokens], device=device)
        plain, logits = (model(ids[:, :-1]).logits[0, -8:].float() for model in (eager, exact))
        shortfall = logits.amax(1) - logits.gather(1, ids[0, -8:, None])[:, 0]
        assert len(tokens) == 8 and shortfall.max() <= 4 * (plain - logits).abs().max()


def test_a_model_that_selects_its_keys(device, small_models):
    """With one layer, whose selection does not depend on attention's rounding."""
    eager = small_models.sparse().to(device, torch.bfloat16)
    del eager.model.layers[1:]
    given = small_models.inputs("plain", 150, device)
    expected = eager(**given).logits.float()
    error = (small_models.on_attngen(eager)(**given).logits - expected).norm() / expected.norm()
    assert error < 4 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(
    ("kind", "cache"),
    [*itertools.product([*KINDS, "t5"], ["dynamic", "static"]), ("llama4", "dynamic"), ("gemma4", "dynamic")],
)
@pytest.mark.parametrize("form", ["left", "right"])
def test_generation(device, small_models, models, kind, cache, form):
    ours, *others = models(kind)
    given, steps = small_models.inputs(form, 40, device), 10
    options = {"max_new_tokens": steps, "return_dict_in_generate": True, "output_logits": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    result = ours.generate(**given, **options)

    # The others are made to take the same tokens, as rounding may tip a choice.
    def next_token(row, ids):
        return [int(result.sequences[row, len(ids)])]

    results = [result, *(m.generate(**given, **options, prefix_allowed_tokens_fn=next_token) for m in others)]
    assert_as_accurate(*(torch.stack(each.logits) for each in results))


@pytest.mark.parametrize("has_window", [False, True])
@pytest.mark.parametrize("form", ["left", "right", "packed", "own mask"])
@torch.no_grad()
def test_a_graph_follows_a_new_mask(cuda, small_models, has_window, form):
    """Through the attention layers alone: Transformers' own code may wait for the device."""
    from transformers import masking_utils

    from attngen.integrations import _layer, _masks

    given = small_models.inputs(form, 150, cuda)
    values = given.get("attention_mask", given.get("position_ids"))
    values = values.bool() if form in ("left", "right") else values
    q, k, v = torch.randn(3, 3, 4, 150, 64, dtype=torch.bfloat16, device=cuda)
    layer, options = torch.nn.Module(), {"batch_size": 3, "q_length": 150, "kv_length": 150, "device": cuda}
    if has_window:
        options |= {"mask_function": masking_utils.sliding_window_causal_mask_function(40), "local_size": 40}

    def run():
        if form == "packed":
            return _layer.attend(layer, q, k, v, _masks.make(**options), position_ids=values)[0]
        mask = values if form == "own mask" else _masks.make(**options, attention_mask=values)
        return _layer.attend(layer, q, k, v, mask)[0]

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    values.copy_(values.flip(0))
    graph.replay()
    torch.testing.assert_close(found, run(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("form", ["left", "right", "gaps", "packed"])
def test_more_layers_add_no_synchronisation(cuda, small_models, form):
    def waits(layers):
        model = small_models.decoder("gemma2", num_hidden_layers=layers).to(cuda, torch.bfloat16)
        model, given = small_models.on_attngen(model), small_models.inputs(form, 40, cuda)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(**given)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        # Transformers' own cache copies its window size to the device in every sliding layer.
        others = [warning for warning in caught if not warning.filename.endswith("cache_utils.py")]
        return sum("called a synchronizing" in str(warning.message) for warning in others)

    assert 0 < waits(6) <= waits(2)


def test_float32_needs_autocast(cuda, small_models, models):
    _, eager, exact = models("llama")
    ours, given = small_models.on_attngen(exact), small_models.inputs("plain", 40, cuda)
    with pytest.raises(ValueError, match=r"Load the model with dtype=torch\.bfloat16"):
        ours(**given)
    with torch.autocast("cuda", torch.bfloat16):
        found = ours(**given).logits
    assert_as_accurate(found, eager(**given).logits, exact(**given).logits)
