"""Small random checkpoints for the engines to serve, and how far an answer is from Transformers'."""

import torch
import transformers

VOCABULARY = 512
LAYERS = 2
WINDOW = 24
SELECTED_KEYS = 64

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.08,  # with the usual 0.02, attention is close to a plain average
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
_LATENT = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 128,
    "first_k_dense_replace": LAYERS,  # no layer has experts
    "initializer_range": 0.05,
}
# By Transformers' model type.
KINDS = {
    "llama": _GROUPED | {"head_dim": 128},
    "qwen3": _GROUPED,
    "gemma2": _GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 40},
    # Every token takes every expert, so that rounding cannot change its route.
    "gpt_oss": _GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    # The full layers have heads of 512, and the last two layers take the keys of the first two.
    "gemma4_text": _GROUPED
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
    "bert": {},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": SELECTED_KEYS},
}


def save(kind, folder, **changes):
    """Writes a checkpoint in bfloat16, with `changes` to its configuration. Returns the folder's name."""
    config = transformers.AutoConfig.for_model(kind, **_COMMON | KINDS.get(kind, _GROUPED) | changes)
    auto_class = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(2, 1)
        if kind == "qwen3" and name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.data.uniform_(0.5, 1.5)
        if kind == "gemma4_text" and name.endswith("q_norm.weight"):  # its scores have no other scale
            parameter.data.fill_(0.1)
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def prompts(*lengths, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def _load(auto_class, folder, dtype):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto_class.from_pretrained(folder, dtype=dtype, **eager)


@torch.no_grad()
def logprobs(folder, prompts, answers, dtype=torch.float32):
    """Transformers' log-probabilities for each token of the answers in turn: [tokens, vocabulary]."""
    model, rows = _load(transformers.AutoModelForCausalLM, folder, dtype), []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows.append(model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :])
    return torch.cat(rows).float().log_softmax(-1)


@torch.no_grad()
def hidden_states(folder, prompts, dtype=torch.float32):
    """An encoder's last hidden states, [tokens, hidden] for each prompt."""
    model = _load(transformers.AutoModel, folder, dtype)
    return [model(torch.tensor([prompt])).last_hidden_state[0].float() for prompt in prompts]


def distance(found, expected):
    """The root mean square of the error in the row that has most, so that one wrong token shows."""
    return (torch.as_tensor(found) - expected).square().mean(-1).sqrt().max().item()


def assert_within_rounding(found, expected):
    """`expected(dtype)` is Transformers' result. Allows twice the error that it has itself in bfloat16."""
    exact = expected(torch.float32)
    error, rounding = distance(found, exact), distance(expected(torch.bfloat16), exact)
    assert error <= 2 * rounding, (
        f"the error is {error:.4f}; that of Transformers in bfloat16 is {rounding:.4f}"
    )


def with_one_prefix(prefix, count):
    """Prompts that each add three tokens of their own."""
    return [prefix + own for own in prompts(*[3] * count, seed=3)]
