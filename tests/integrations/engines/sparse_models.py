"""Small random checkpoints of DeepSeek-V4 and MiniMax-M3, as their publishers write them, and their judge.

DeepSeek-V4's experts give 0 and its hyper-connections are zeros, which makes them a plain residual. So the
engines can do without the kernels of both. In each model only the last layer has an indexer, so a choice
changes one token's result alone.
"""

import json
import re
from pathlib import Path

import safetensors.torch
import torch
import transformers
from tests.integrations.engines import models

V4, M3 = "deepseek_v4", "minimax_m3"
TOPK = 3
LAYERS = {V4: 3, M3: 2}
# Between a token's last pick and the next best, in standard deviations of the scores. FP8 moves one by 0.04.
_CLEAR_MARGIN = 0.2

_PRODUCTS = torch.matmul, torch.bmm, torch.nn.functional.linear

_COMMON = {
    "vocab_size": models.VOCABULARY,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_FIELDS = {
    V4: {
        "num_hidden_layers": LAYERS[V4],
        "compress_ratios": [0, 128, 4, 0],  # the last is the draft layer's
        "num_nextn_predict_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "sliding_window": 16,
        "index_n_heads": 8,
        "index_head_dim": 128,
        "index_topk": TOPK,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 4,
            "original_max_position_embeddings": 512,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "swiglu_limit": 10.0,
        "num_hash_layers": 0,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    M3: {
        "num_hidden_layers": LAYERS[M3],
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rotary_dim": 64,
        "partial_rotary_factor": 0.5,
        "rope_theta": 5000000,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "use_gemma_norm": True,
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "dense_intermediate_size": 256,
        "moe_layer_freq": [0, 0],
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_attention_freq": [0, 1],
            "sparse_disable_index_value": [0, 1],
            "sparse_block_size": 128,
            "sparse_index_dim": 128,
            "sparse_num_index_heads": 2,
            "sparse_topk_blocks": TOPK,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
        },
    },
}
_TYPES = {
    V4: ("deepseek_v4", "DeepseekV4ForCausalLM"),
    M3: ("minimax_m3_vl_text", "MiniMaxM3SparseForCausalLM"),
}
# From Transformers' names to the publisher's, in this order.
_RENAMED = {
    V4: {
        r"^model\.": "",
        "embed_tokens": "embed",
        "lm_head": "head",
        r"hc_head\.hc": "hc_head",
        r"(attn|ffn)_hc\.": r"hc_\1_",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attn",
        r"compressor\.indexer\.(scorer\.)?(q_b|weights)": r"indexer.\2",
        r"compressor\.indexer": "indexer.compressor",
        r"compressor\.kv_norm": "compressor.norm",
        "position_bias": "ape",
        "sinks": "attn_sink",
        "q_a_norm": "q_norm",
        "(q_a|q_b|kv|gate|o_a|o_b)_proj": r"w\1",
    },
    M3: {r"indexer\.": "index_"},
}


def fields_of(kind):
    model_type, architecture = _TYPES[kind]
    named = {"model_type": model_type, "architectures": [architecture], "dtype": "bfloat16"}
    return _COMMON | _FIELDS[kind] | named


def _reference(kind):
    """The same weights on every call, which bfloat16 holds exactly."""
    fields = json.loads(json.dumps(_COMMON | _FIELDS[kind]))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = transformers.AutoConfig.for_model(_TYPES[kind][0], **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if re.search(r"_hc\.|hc_head|experts", name):
            weight.zero_()
        elif "norm" in name:
            weight.uniform_(0.5, 1.5, generator=generator).sub_(
                int(kind == M3)
            )  # which adds 1 to its weights
        else:
            is_projection = "proj" in name or "lm_head" in name
            # Attention's outputs are small beside the embeddings, and would hardly show.
            gain = 4 if re.search("o_proj|o_b_proj", name) else 1
            weight.normal_(0, gain * weight.shape[-1] ** -0.5 if is_projection else 1, generator=generator)
        weight.copy_(weight.bfloat16())
    return model


def save(kind, folder, **changes):
    weights = {}
    for name, weight in _reference(kind).state_dict().items():
        for pattern, replacement in _RENAMED[kind].items():
            name = re.sub(pattern, replacement, name)
        if "gate_up_proj" in name and kind == M3:
            halves = zip(("gate", "up"), weight.chunk(2), strict=True)
            weights |= {name.replace("gate_up", part): half for part, half in halves}
        elif kind == M3 or ".mlp." not in name:
            weights[name] = weight
    if kind == V4:
        weights |= _draft_layer(weights)
    weights = {
        name: x.clone() if re.search("hc_|ape|sink", name) else x.bfloat16() for name, x in weights.items()
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(fields_of(kind) | changes))
    return str(folder)


def _draft_layer(weights):
    """The model's first layer, which here takes only the token. So some of its guesses hold."""
    width = _COMMON["hidden_size"]
    own = {
        name.removeprefix("layers.0."): x
        for name, x in weights.items()
        if name.startswith(("layers.0.", "hc_head", "norm"))
    }
    own |= {"e_proj.weight": torch.eye(width), "h_proj.weight": torch.zeros(width, width)}
    own |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm")}
    return {f"mtp.0.{name}": x for name, x in own.items()}


class _Margins(torch.overrides.TorchFunctionMode):
    """Notes how clear each token's choice is. The experts are chosen with another k."""

    def __init__(self, tokens):
        super().__init__()
        self.least = torch.full((tokens,), torch.inf)

    def __torch_function__(self, function, types, args=(), options=None):
        options = options or {}
        if (
            function in _PRODUCTS and args[0].dtype == torch.bfloat16
        ):  # the same sums, far sooner on most CPUs
            return function(*(x if x is None else x.float() for x in args), **options).bfloat16()
        if (
            function in (torch.topk, torch.Tensor.topk)
            and (*args, options.get("k"))[1] == TOPK < args[0].shape[-1]
        ):
            scores = args[0].float()
            best = scores.topk(TOPK + 1).values
            margins = (best[..., -2] - best[..., -1]).nan_to_num(torch.inf) / scores[scores.isfinite()].std()
            self.least = margins.reshape(-1, len(self.least)).amin(0)
        return function(*args, **options)


def _logprobs(model, prompts, answers):
    rows, margins = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = torch.tensor([prompt + answer[:-1]])
        with _Margins(tokens.shape[1]) as seen:
            rows.append(model(tokens, use_cache=False).logits[0, len(prompt) - 1 :])
        margins.append(seen.least[len(prompt) - 1 :])
    return torch.cat(rows).float().log_softmax(-1), torch.cat(margins)


def assert_matches_transformers(kind, prompts, answers, found, *, in_fp8):
    """Judges the tokens whose choice no rounding can change, as `models.assert_within_rounding` does."""
    model = _reference(kind)
    exact, margins = _logprobs(model, prompts, answers)
    for name, module in model.named_modules():
        if in_fp8 and name.endswith((".kv_norm", "attn.k_norm", "v_proj")) and "kv_proj" not in name:
            module.register_forward_hook(lambda _, given, x: x.to(torch.float8_e4m3fn).to(x.dtype))
    for weight in model.parameters():  # and not the frequencies of RoPE
        weight.data = weight.data.bfloat16()
    rounded, _ = _logprobs(model, prompts, answers)
    is_clear = margins > _CLEAR_MARGIN
    assert (is_clear & (margins < 1e9)).sum() >= 3, "too few tokens have a choice, and a clear one"
    expected = {torch.float32: exact[is_clear], torch.bfloat16: rounded[is_clear]}
    models.assert_within_rounding(torch.tensor(found)[is_clear], expected.get)
