"""A small trained model, and what its attention layers are given.

`python tests/support/real_model.py FILE [TOKENS]` saves the latter, for ATTNGEN_TEST_ACTIVATIONS on a
machine with no network, and for the benchmarks of skip-softmax.
"""

import functools
import sys
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = (0, 3, 11, 29)
_TOKENS = 448


@functools.cache
def load():
    """The tokenizer, and the model in float32."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"needs {NAME}, which could not be downloaded: {str(error).splitlines()[0]}")


@torch.no_grad()
def activations(tokens=_TOKENS):
    """Of a few layers, on pages of Python's manual: bfloat16 q, k and v, each [1, tokens, heads, dim]."""
    tokenizer, model = load()
    layers = []

    def record(module, query, key, value, *args, **options):
        if module.layer_idx in _LAYERS:
            layers.append([x.transpose(1, 2).bfloat16().contiguous() for x in (query, key, value)])
        return sdpa_attention_forward(module, query, key, value, *args, **options)

    transformers.AttentionInterface.register("recording", record)
    model.set_attn_implementation("recording")
    text = " ".join((topics["execmodel"] + topics["compound"]).split())
    model.model(tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids)
    return layers


if __name__ == "__main__":
    torch.save(activations(*map(int, sys.argv[2:])), sys.argv[1])
