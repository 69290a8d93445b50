"""A small random checkpoint of DeepSeek-V4.1, and the model in plain PyTorch, as Transformers lacks it.

The engines run its layers side by side, each on the embeddings. So a token's result depends on its own
choices alone, and not on those that earlier tokens made.
"""

import functools
import json
from pathlib import Path

import safetensors.torch
import torch
from tests.integrations.engines import sparse_models
from torch.nn.functional import pad, rms_norm

from attngen.reference import indexer

V41 = "deepseek_v41"
# A sliding layer; one that compresses by 2 and chooses; one that follows it; one that nominates; and one that
# chooses among those candidates.
RATIOS, COMPRESSING, CHOOSING, NOMINATING = [0, 2, 2, 1, 1], [1, 3], [1, 3, 4], 3
_BLOCKS, _BLOCK_SIZE = 4, 8
_FIELDS = sparse_models.fields_of(sparse_models.V4) | {
    "num_hidden_layers": len(RATIOS),
    "num_nextn_predict_layers": 0,
    "compress_ratios": RATIOS,
    "kv_source_layer_ids": COMPRESSING,
    "index_source_layer_ids": CHOOSING,
    "candidate_source_layer_id": NOMINATING,
    "candidate_topk_blocks": _BLOCKS,
    "candidate_block_size": _BLOCK_SIZE,
}
_FIELDS["rope_scaling"] = _FIELDS["rope_scaling"] | {"factor": 1, "original_max_position_embeddings": 2048}
_WIDTH, _HEADS, _LOW, _GROUPS, _ROW, _KEY = 256, 8, 128, 2, 512, 128


@functools.cache
def _weights():
    shapes = {
        "embed": (_FIELDS["vocab_size"], _WIDTH),
        "head": (_FIELDS["vocab_size"], _WIDTH),
        "norm": (_WIDTH,),
    }
    for layer, ratio in enumerate(RATIOS):
        own = {"wq_a": (_LOW, _WIDTH), "q_norm": (_LOW,), "wq_b": (_HEADS * _ROW, _LOW)}
        own |= {"wkv": (_ROW, _WIDTH), "kv_norm": (_ROW,)}
        own |= {"wo_a": (_GROUPS * _LOW, _HEADS // _GROUPS * _ROW), "wo_b": (_WIDTH, _GROUPS * _LOW)}
        if layer in COMPRESSING:
            own |= {f"compressor.{name}": (_ROW, _WIDTH) for name in ("wkv", "wgate")[:ratio]}
            own |= {"compressor.norm": (_ROW,), "indexer.wk": (_KEY, _ROW), "indexer.k_norm": (_KEY,)}
        if layer in CHOOSING:
            own |= {"indexer.wq_b": (_HEADS * _KEY, _LOW), "indexer.weights_proj": (_HEADS, _WIDTH)}
        shapes |= {f"layers.{layer}.attn.{name}": shape for name, shape in own.items()}
        shapes |= {f"layers.{layer}.{name}_norm": (_WIDTH,) for name in ("attn", "ffn")}
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        gain = shape[-1] ** 0.5 if name == "embed" else 3 if name.endswith("wo_b") else 1
        weight = torch.randn(shape, generator=generator) * gain * shape[-1] ** -0.5
        weights[f"{name}.weight"] = (weight if len(shape) == 2 else 1 + 2 * weight).bfloat16()
    for layer in range(len(RATIOS)):
        weights[f"layers.{layer}.attn.attn_sink"] = torch.randn(_HEADS, generator=generator)
        for name, shape in {"fn": (24, 4 * _WIDTH), "base": (24,), "scale": (3,)}.items():
            weights |= {f"layers.{layer}.hc_{part}_{name}": torch.zeros(shape) for part in ("attn", "ffn")}
    return weights


def save(folder, *, with_image_tokens=False):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    images = {
        f"image_{name}": torch.zeros(_WIDTH) for name in ("start", "end", "newline") * with_image_tokens
    }
    safetensors.torch.save_file(_weights() | images, folder / "model.safetensors", {"format": "pt"})
    named = {"model_type": V41, "architectures": ["DeepseekV41ForCausalLM"], "dtype": "bfloat16"}
    text = {name: value for name, value in _FIELDS.items() if name not in named}
    (folder / "config.json").write_text(json.dumps(named | {"text_config": text}))
    return str(folder)


class _Model:
    """With `rounds`, the cached rows are FP8. Index queries and keys are always quantised."""

    def __init__(self, tokens, index_format, rounds):
        self.weights = {name.removesuffix(".weight"): x.float() for name, x in _weights().items()}
        self.x, self.positions = self.weights["embed"][tokens], torch.arange(len(tokens))
        self.index_format, self.rounds = index_format, rounds

    def logprobs(self):
        total = self.x + sum(self.attend(layer, ratio) for layer, ratio in enumerate(RATIOS))
        return self.linear(self.norm(total, "norm"), "head").log_softmax(-1)

    def linear(self, x, name):
        return x @ self.weights[name].T

    def norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.weights[name], _FIELDS["rms_norm_eps"])

    def rotated(self, x, positions):
        turns = torch.polar(torch.tensor(1.0), positions[:, None] * self.base ** -(torch.arange(32) / 32))
        pairs = torch.view_as_complex(x[..., -64:].unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * (turns if x.ndim == 2 else turns[:, None])
        return torch.cat([x[..., :-64], torch.view_as_real(turned).flatten(-2)], -1)

    def cached(self, rows):
        return rows.to(torch.float8_e4m3fn).float() if self.rounds else rows

    def quantized(self, x):
        return indexer.dequantize(indexer.quantize(x.bfloat16(), format=self.index_format, power_of_two=True))

    def attend(self, layer, ratio):
        own, at = f"layers.{layer}.attn", self.positions
        self.base = float(_FIELDS["compress_rope_theta" if ratio else "rope_theta"])
        x = self.norm(self.x, f"{own}_norm")
        low = self.norm(self.linear(x, f"{own}.wq_a"), f"{own}.q_norm")
        q = self.rotated(self.linear(low, f"{own}.wq_b").view(-1, _HEADS, _ROW), at)
        rows = self.cached(self.rotated(self.norm(self.linear(x, f"{own}.wkv"), f"{own}.kv_norm"), at))
        sees = (at <= at[:, None]) & (at > at[:, None] - _FIELDS["sliding_window"])
        if layer in COMPRESSING:
            self.compress(x, own, ratio)
        if layer in CHOOSING:
            self.choose(x, low, layer, ratio)
        if ratio:
            rows, sees = torch.cat([rows, self.rows]), torch.cat([sees, self.chosen], 1)
        scores = (q @ rows.T * _ROW**-0.5).masked_fill(~sees[:, None], -torch.inf)
        sinks = self.weights[f"{own}.attn_sink"].expand(len(x), -1)[..., None]
        heads = self.rotated(torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ rows, -at)
        by_group = self.weights[f"{own}.wo_a"].view(_GROUPS, _LOW, -1)
        low = torch.einsum("tgc,glc->tgl", heads.view(len(x), _GROUPS, -1), by_group)
        return self.linear(low.flatten(1), f"{own}.wo_b")

    def compress(self, x, own, ratio):
        groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        values, starts = self.linear(groups, f"{own}.compressor.wkv"), torch.arange(len(groups)) * ratio
        gates = self.linear(groups, f"{own}.compressor.wgate").softmax(1) if ratio > 1 else 1
        rows = self.norm((values * gates).sum(1), f"{own}.compressor.norm")
        keys = self.norm(self.linear(rows, f"{own}.indexer.wk"), f"{own}.indexer.k_norm")
        self.rows = self.cached(self.rotated(rows, starts))
        self.keys = self.quantized(self.rotated(keys, starts))

    def choose(self, x, low, layer, ratio):
        own, counts = f"layers.{layer}.attn.indexer", (self.positions[:, None] + 1) // ratio
        q = self.rotated(self.linear(low, f"{own}.wq_b").view(-1, _HEADS, _KEY), self.positions)
        scores = (
            (self.quantized(q) @ self.keys.T).relu() * self.linear(x, f"{own}.weights_proj")[..., None]
        ).sum(1)
        scores = scores.masked_fill(torch.arange(len(self.keys)) >= counts, -torch.inf)
        if layer == NOMINATING:
            blocks = pad(scores, (0, -len(self.keys) % _BLOCK_SIZE), value=-torch.inf).unflatten(
                1, (-1, _BLOCK_SIZE)
            )
            maxima = blocks.amax(-1).scatter(1, (counts - 1) // _BLOCK_SIZE, torch.inf)
            self.candidates = _best(maxima, _BLOCKS).repeat_interleave(_BLOCK_SIZE, 1)[:, : len(self.keys)]
        elif layer > NOMINATING:
            scores = scores.masked_fill(~self.candidates, -torch.inf)
        self.chosen = _best(scores, sparse_models.TOPK)


def _best(scores, count):
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, order, True) & (scores > -torch.inf)


def assert_matches_reference(prompts, answers, found, index_format):
    """Rounding changes a close choice now and then, and that token's result with it. A fault changes all."""
    found, agreeing = torch.tensor(found).split([len(answer) for answer in answers]), []
    for prompt, answer, own in zip(prompts, answers, found, strict=True):
        tokens = torch.tensor(prompt + answer[:-1])
        exact, rounded = (
            _Model(tokens, index_format, x).logprobs()[len(prompt) - 1 :] for x in (False, True)
        )
        errors, rounding = ((x - exact).square().mean(1).sqrt() for x in (own, rounded))
        agreeing.append(errors <= 2 * rounding.max())
        assert agreeing[-1].any(), f"after {len(prompt)} tokens the errors are {errors}; FP8 gives {rounding}"
    assert torch.cat(agreeing).float().mean() >= 0.5, agreeing
