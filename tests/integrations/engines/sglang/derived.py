"""Checkpoints that Transformers cannot write, each made from one that it can."""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tests.integrations.engines import models


def _read(source):
    source = Path(source)
    config = json.loads((source / "config.json").read_text())
    return config, safetensors.torch.load_file(source / "model.safetensors")


def _write(source, config, weights):
    folder = Path(source) / "derived"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _projections(layer):
    return [f"model.layers.{layer}.self_attn.{name}_proj.weight" for name in "qkv"]


def baichuan(llama):
    """It is a Llama with ALiBi in place of RoPE."""
    config, weights = _read(llama)
    for layer in range(models.LAYERS):
        packed = torch.cat([weights.pop(name) for name in _projections(layer)])
        weights[f"model.layers.{layer}.self_attn.W_pack.weight"] = packed
    return _write(llama, config | {"architectures": ["BaichuanForCausalLM"]}, weights)


@torch.no_grad()
def logprobs_with_alibi(llama, prompts, answers, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=dtype, attn_implementation="eager")
    heads, rows = model.config.num_attention_heads, []
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer[:-1]])
        distances = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
        bias = (-slopes[:, None, None] * distances).masked_fill(distances < 0, -torch.inf)
        rows.append(model(tokens, attention_mask=bias[None].to(dtype)).logits[0, len(prompt) - 1 :])
    return torch.cat(rows).float().log_softmax(-1)


def kimi(deepseek):
    """K2.5 holds DeepSeek-V3 as its language model. Its vision encoder is never run."""
    text, weights = _read(deepseek)
    sizes = {"num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": text | {"model_type": "kimi_k2"},
        "vision_config": sizes | {f"vt_{name}": size for name, size in sizes.items()},
    }
    config["vision_config"]["text_hidden_size"] = text["hidden_size"]
    return _write(deepseek, config, {f"language_model.{name}": values for name, values in weights.items()})


# The drafts have the model's own layers and take nothing from its states, so that some of their guesses hold.


def eagle(llama):
    config, weights = _read(llama)
    width = config["hidden_size"]
    for name in _projections(0):  # in place of the first norm, which it lacks
        weights[name] = weights[name] / config["initializer_range"]
    del weights["model.layers.0.input_layernorm.weight"], weights["model.norm.weight"]
    weights = {name.removeprefix("model."): values for name, values in weights.items()}
    weights |= {"fc.weight": torch.eye(width, 2 * width), "fc.bias": torch.zeros(width)}
    return _write(llama, config | {"architectures": ["LlamaForCausalLMEagle"]}, weights)


def eagle3(llama):
    config, weights = _read(llama)
    width, states = config["hidden_size"], list(range(-1, models.LAYERS - 1))  # each layer's input
    for name in _projections(0):
        weights[name] = torch.nn.functional.pad(weights[name], (0, width))
    weights["fc.weight"] = torch.zeros(width, len(states) * width)
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": models.VOCABULARY}
    return _write(llama, config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": states}}, weights)


MODELS = {"baichuan": baichuan, "kimi": kimi}
DRAFTS = {"STANDALONE": str, "EAGLE": eagle, "EAGLE3": eagle3}  # the first is the model itself
