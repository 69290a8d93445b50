"""A trained model on the CPU path."""

import pytest
import torch
from tests.support import real_model

import attngen.integrations.transformers

PROMPTS = ["The capital of France is", "Water boils at one hundred degrees, and it freezes at"]


@pytest.fixture
def tokenizer():
    attngen.integrations.transformers.register()
    return real_model.load()[0]


def model_with(implementation):
    _, model = real_model.load()
    model.set_attn_implementation(implementation)
    return model


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_a_left_padded_forward_pass(tokenizer):
    given = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    real = given.attention_mask.bool()
    assert_close(*(model_with(name)(**given).logits[real] for name in ("attngen", "eager")))


def test_packed_prompts_equal_separate_ones(tokenizer):
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in prompts])[None]
    expected = torch.cat([model_with("eager")(ids).logits for ids in prompts], 1)
    assert_close(model_with("attngen")(torch.cat(prompts, 1), position_ids=positions).logits, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(tokenizer, cache):
    given = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    found, expected = (model_with(name).generate(**given, **options) for name in ("attngen", "eager"))
    assert found.equal(expected)
    assert "Paris" in tokenizer.decode(found[0])
