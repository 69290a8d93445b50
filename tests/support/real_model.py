"""A small trained model, and what its attention layers are given.

`python tests/support/real_model.py FILE [TOKENS]` saves the latter, for ATTNGEN_TEST_ACTIVATIONS on a
machine with no network, and for the benchmarks of skip-softmax.
"""

import functools
import sys
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS = (0, 3, 11, 29)
_TOKENS = 448


@functools.cache
def _is_reachable(name):
    """It asks once, where Transformers would try each file again for most of a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=10)
    except Exception:  # of whichever HTTP library that release uses
        return False
    return True


def pretrained(auto_class, name, **options):
    """From the hub or its cache. Otherwise the test is skipped."""
    try:
        return auto_class.from_pretrained(name, local_files_only=not _is_reachable(name), **options)
    except OSError as error:
        pytest.skip(f"needs {name}, which could not be downloaded: {str(error).splitlines()[0]}")


@functools.cache
def load():
    """The tokenizer, and the model in float32."""
    model = pretrained(transformers.AutoModelForCausalLM, NAME, dtype=torch.float32)
    return pretrained(transformers.AutoTokenizer, NAME, padding_side="left"), model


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
