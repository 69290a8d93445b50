"""A trained T5 on the CPU path. The GPU test test_t5.py runs the same layers on the kernels."""

import pytest
import torch
from tests.support import t5_layers
from tests.support.small_models import on_attngen


@pytest.mark.parametrize(
    ("kind", "queries"), [("encoder", None), ("decoder", None), ("decoder", 1), ("cross", None), ("cross", 1)]
)
def test_a_layer_equals_that_of_transformers(kind, queries):
    t5_layers.check(kind, "cpu", torch.float32, queries)


def test_the_whole_model_translates():
    tokenizer, eager = t5_layers.load()
    texts = [f"translate English to German: {text}" for text in ("The house is wonderful.", "Thanks.")]
    given = tokenizer(texts, return_tensors="pt", padding=True)
    found, expected = (model.generate(**given, max_new_tokens=8) for model in (on_attngen(eager), eager))
    assert found.equal(expected)
    assert "Haus" in tokenizer.decode(found[0])
