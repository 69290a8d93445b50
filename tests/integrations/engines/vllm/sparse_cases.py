"""DeepSeek-V4, V4.1 and MiniMax-M3 in vLLM: what it is asked, and how its replies are judged."""

import functools

from tests.integrations.engines import deepseek_v41, models, sparse_models
from tests.integrations.engines.deepseek_v41 import V41
from tests.integrations.engines.sparse_models import M3, V4
from tests.integrations.engines.vllm import cases

_save = functools.cache(sparse_models.save)


def case(kind, folder, lengths, tokens, *, drafts=0, variables=(), layers=None, **settings):
    """The longest prompt takes several chunks. A second round has most of it, from the prefix cache."""
    prompts = models.prompts(*lengths)
    if kind == V41:
        settings["language_model_only"] = True
        settings["attention_config"] = {"indexer_sparse_logits": True}  # as it is by default on a GPU
    if drafts:
        drafter = cases.drafter(folder, drafts, is_stranger=True)
        settings["speculative_config"] = drafter | ({"method": "mtp", "model": None} if kind == V4 else {})
    return {
        "model": deepseek_v41.save(folder / kind, with_image_tokens=True)
        if kind == V41
        else _save(kind, folder / kind),
        "rounds": [prompts, [max(prompts, key=len) + prompts[0]]],
        "tokens": tokens,
        "settings": {"max_model_len": 1024} | settings,
        "variables": dict(variables),
        "layers": layers,
    }


def assert_matches_transformers(case, reply):
    assert not cases.succeeded(reply)["alarms"]
    kind, settings = case["model"].rpartition("/")[2], case["settings"]
    has_drafts = "speculative_config" in settings
    callers = {name: set(layers) for name, layers in reply["calls"].items()}
    prompts = [prompt for prompts in case["rounds"] for prompt in prompts]
    assert reply["cached"][-1] >= 256
    if kind == V41:
        assert len(callers["sparse"]) == len(deepseek_v41.RATIOS)
        deepseek_v41.assert_matches_reference(prompts, reply["answers"], reply["rows"], "fp8")
        return
    if kind == V4:
        layers = [f"model.layers.{i}.attn" for i in range(sparse_models.LAYERS[V4] + has_drafts)]
        assert callers["sparse"] == callers["append"] == set(layers)
        assert callers["select"] == callers["paged_select"] == {layers[2]}
        assert ("invariant sparse" in callers) == ("VLLM_BATCH_INVARIANT" in case["variables"])
    else:
        layers = [f"model.layers.{i}.self_attn.attn" for i in range(sparse_models.LAYERS[M3])]
        assert callers["paged_attention"] >= set(layers) and callers["block_maxima"] == {layers[1]}
    assert not has_drafts or reply["metrics"]["vllm:spec_decode_num_accepted_tokens"] > 0
    cache_format = settings.get("kv_cache_dtype", "fp8" if kind == V4 else "auto")
    sparse_models.assert_matches_transformers(
        kind, prompts, reply["answers"], reply["rows"], in_fp8=cache_format == "fp8"
    )
