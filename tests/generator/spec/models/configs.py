"""Model configs, and ways to see what gen-kernels makes of them."""

import json

import transformers

from attngen_generator.spec.models.config import Config
from attngen_generator.spec.models.model import Model

LINEAR = {"linear", "linear_step", "causal_conv", "gated_norm"}
V3 = {"model_type": "deepseek_v3", "torch_dtype": "bfloat16"}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
COMPRESSING = {
    **LLAMA,
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "head_dim": 512,
    "sliding_window": 128,
    "index_topk": 512,
    "compress_ratios": [0, 0, 4, 128, 0],
}


def read(fields):
    return Model(Config(fields, "config.json"))


def needs(fields):
    """Each kind of attention as its head size and features."""
    features = ("window", "alibi", "softcapping", "sinks", "chunks", "key_ranges", "distance_bias")
    return {
        " ".join([str(a.head_dim), *["encoder"] * (not a.generates), *(f for f in features if getattr(a, f))])
        for a in read(fields).attention
    }


def saved(model_type, **changes):
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


def kernels(result):
    assert result.exit_code == 0, result.stderr
    return [k["name"] for family in json.loads(result.stdout)["families"].values() for k in family["kernels"]]


def families_of(names):
    return {name.split("_sm90")[0] for name in names}
