"""Small random Transformers models and their inputs, for tests on the CPU and on a GPU."""

import copy

import torch
import transformers

import attngen.integrations.transformers

VOCABULARY = 128
WINDOW = 8
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.15,  # with the usual 0.02, attention is close to a plain average
}
DECODERS = {
    "llama": {},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 40},
    # Every token takes every expert, so that rounding cannot change its route.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def decoder(kind, **changes):
    """In float32, with eager attention."""
    config = transformers.AutoConfig.for_model(kind, **_DECODER | DECODERS.get(kind, {}) | changes)
    return build(transformers.AutoModelForCausalLM, config)


def llama4():
    experts = {"moe_layers": [], "intermediate_size_mlp": 64, "num_local_experts": 1}
    return decoder("llama4_text", attention_chunk_size=WINDOW, no_rope_layers=[1, 0], **experts)


def gemma3():
    """Its vision tower is never run: token_type_ids alone make the image spans."""
    text = _DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    return build(transformers.AutoModelForImageTextToText, config)


def glm5_next(**changes):
    """It has no class without a vision tower, which is never run."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "projection_intermediate_size": 16}
    config = transformers.Glm5NextConfig(text_config=_DECODER | changes, vision_config=vision)
    return build(transformers.AutoModelForImageTextToText, config)


def gemma4():
    """Its last two layers attend the keys of the first two."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    }
    return decoder("gemma4_text", num_kv_shared_layers=2, sliding_window=WINDOW, **layers, **sizes)


def sparse(kind="deepseek_v32"):
    """Each query attends the few keys that an indexer picks."""
    if kind == "deepseek_v4":  # which appends compressed keys to its mask
        layers = {
            "layer_types": ["compressed_sparse_attention", "sliding_attention"],
            "sliding_window": WINDOW,
        }
        experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        ranks = {"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "num_key_value_heads": 1}
        return decoder(kind, index_topk=2, index_head_dim=32, index_n_heads=16, **layers, **experts, **ranks)
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16}
    indexer = {"index_topk": 6, "index_head_dim": 32, "index_n_heads": 16}
    dense = {"mlp_layer_types": ["dense"] * 2, "first_k_dense_replace": 2}
    return decoder(kind, num_key_value_heads=4, head_dim=16, v_head_dim=32, **latent, **indexer, **dense)


def batch_tokens(model, prompts, steps, **options):
    """By continuous batching, with so little room that prompts are cut and batches are mixed."""
    generation = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        block_size=4, num_blocks=256, max_batch_tokens=16, **options
    )
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching).values()
    assert [result.error for result in results] == [None] * len(prompts)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def t5():
    sizes = {"d_model": 64, "d_kv": 64, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0, "eos_token_id": None}
    return build(transformers.AutoModelForSeq2SeqLM, transformers.T5Config(**sizes, **tokens))


def build(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "relative_attention_bias.weight")):
            parameter.data.normal_(2, 1)
    return model


def on_attngen(model):
    attngen.integrations.transformers.register()
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("attngen")
    for part in twin.modules():  # T5's stacks have configs of their own, which that call misses
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("attngen")
    assert twin.config._attn_implementation == "attngen"
    return twin


def inputs(form, length, device="cpu"):
    """Three rows, of which the last two have padding or further sequences."""
    ids = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(length))
    numbers, cuts = torch.arange(length), torch.tensor([[0], [3], [length * 2 // 3]])
    options = {
        "plain": {},
        "left": {"attention_mask": (numbers >= cuts).long()},
        "right": {"attention_mask": (numbers < length - cuts.clamp(max=WINDOW - 1)).long()},  # all see a key
        "gaps": {"attention_mask": ((numbers < cuts) | (numbers >= cuts + cuts // 4)).long()},
        "packed": {"position_ids": torch.where(numbers < cuts, numbers, numbers - cuts)},
        "own mask": {"attention_mask": _additive_mask(length)},
    }[form]
    if form == "gaps":
        options["attention_mask"][1, 2] = 0
    on_device = {name: tensor.to(device) for name, tensor in ({"input_ids": ids} | options).items()}
    return on_device | ({"use_cache": False} if form == "packed" else {})


def _additive_mask(length):
    """Random values for each head, with some keys hidden."""
    values = torch.randn(3, 4, length, length, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    return values.masked_fill((values < -1) & ~torch.eye(length, dtype=torch.bool), -torch.inf)


def eager_logits(model, given):
    """Packed sequences are run one by one, as not every model's eager attention keeps them apart."""
    if "position_ids" not in given:
        return model(**given).logits
    ids, starts = given["input_ids"], (given["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist()
    logits = [model(sequence[None]).logits[0] for sequence in ids.flatten().tensor_split(starts)]
    return torch.cat(logits).unflatten(0, ids.shape)


def after_left_padding(logits, given):
    """Earlier positions see no key, and every implementation gives them something else."""
    mask = given.get("attention_mask")
    return logits if mask is None or mask.ndim == 4 else logits[mask.cumsum(1) > 0]
