"""What vLLM is asked to serve, on the CPU and on a GPU, and how its replies are judged."""

import contextlib
import functools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from tests.integrations.engines import models, processes

_INSIDE = f"{__package__}.inside"
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_KIMI_K3_GEMM_AR": "0",  # which imports CUTLASS
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_PAGED = ("append_kv", "paged_attention")
_CALLS = {
    "bert": ("attention",),
    "deepseek_v3": ("append", "decode", "prefill"),
    "kimi_k2": ("append", "decode", "prefill"),
    "deepseek_v32": ("sparse", "paged_select", "select"),
}
_ENCODER = {
    "runner": "pooling",
    "skip_tokenizer_init": False,
    "pooler_config": {"task": "token_embed", "use_activation": False},
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
}
SIZES = {"cudagraph_capture_sizes": [1, 2, 4, 8, 24, 32, 48, 96]}  # five requests are padded


def graphs(mode):
    return {"compilation_config": {"mode": 0, "cudagraph_mode": mode, **SIZES}}


def _config_of(model):
    return json.loads(Path(model, "config.json").read_text())


def _layers_of(model):
    config = _config_of(model)
    return config.get("num_hidden_layers") or config["n_layer"]  # BLOOM's name


def _kimi(folder):
    """DeepSeek-V3 with Kimi K2's heads, under its model type. Transformers reads the folder `reference`."""
    saved = models.save("deepseek_v3", folder / "reference", num_attention_heads=64, num_key_value_heads=64)
    (folder / "config.json").write_text(json.dumps(_config_of(saved) | {"model_type": "kimi_k2"}))
    (folder / "model.safetensors").symlink_to(f"{saved}/model.safetensors")
    return str(folder)


def _eagle(folder):
    """A layer of Llama, whose input is a projection of the next token and of the target's hidden state."""
    path = Path(models.save("llama", folder, num_hidden_layers=1), "model.safetensors")
    weights = {
        name.removeprefix("model."): weight
        for name, weight in safetensors.torch.load_file(path).items()
        if name.startswith("model.layers") and "input_layernorm" not in name
    }
    width = _config_of(folder)["hidden_size"]
    weights["fc.weight"] = torch.randn(width, 2 * width).bfloat16() * width**-0.5
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return str(folder)


@functools.cache
def checkpoint(kind, folder, **changes):
    if make := {"kimi_k2": _kimi, "eagle": _eagle}.get(kind):
        return make(folder / kind)
    saved = models.save(kind, folder / kind, **changes)
    if kind == "bert":  # vLLM's pooling needs a tokenizer
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, models.VOCABULARY))]
        transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(saved)
    if kind == "deepseek_v32":  # releases of Transformers disagree on its names, and the real model has none
        config = _config_of(saved)
        config.pop("layer_types", None)
        Path(saved, "config.json").write_text(json.dumps(config))
    if kind == "gpt_oss":  # the engine runs it without its experts
        path = f"{saved}/model.safetensors"
        weights = safetensors.torch.load_file(path)
        weights = {name: weight * ("experts.down_proj" not in name) for name, weight in weights.items()}
        safetensors.torch.save_file(weights, path, {"format": "pt"})
    return saved


def drafter(folder, drafts, eagle=False, *, is_stranger):
    """A stranger's drafts would never be accepted, so vLLM is told to accept some at random."""
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": drafts}
    return {
        "method": "eagle" if eagle else "draft_model",
        "model": checkpoint("eagle" if eagle else "llama", folder),
        "attention_backend": "ATTNGEN",
        "num_speculative_tokens": drafts,
        **(forced if is_stranger else {}),
    }


def case(
    kind, folder, lengths, tokens, *, drafts=0, eagle=False, variables=(), layers=None, sharers=0, **settings
):
    """The longest prompt takes several chunks, and a second round hits it in the prefix cache.

    A third round has `sharers` requests that all start with it.
    """
    prompts = models.prompts(*lengths)
    if "decode_context_parallel_size" in settings:  # for ranks that would otherwise hold the same head
        model = checkpoint(kind, folder / "one-kv-head", num_key_value_heads=1)
    else:
        model = checkpoint(kind, folder)
    if kind == "bert":
        return {"model": model, "rounds": [prompts], "settings": _ENCODER | settings}
    if drafts:
        settings["speculative_config"] = drafter(folder, drafts, eagle, is_stranger=eagle or kind != "llama")
    rounds = [prompts, [max(prompts, key=len) + prompts[0]]]
    if sharers:
        rounds.append(models.with_one_prefix(max(prompts, key=len), sharers))
        settings["max_num_seqs"] = sharers
    more = {"tokens": tokens, "settings": settings, "variables": dict(variables), "layers": layers}
    return {"model": model, "rounds": rounds, **more}


def serve(cases, folder, device, niceness=0):
    """Runs the cases in one process."""
    folder.mkdir(parents=True, exist_ok=True)
    if device == "cpu":
        platform = folder / "cpu_platform-0.dist-info"
        platform.mkdir()
        (platform / "METADATA").write_text("Name: cpu_platform\nVersion: 0\n")
        (platform / "entry_points.txt").write_text(
            f"[vllm.platform_plugins]\ncpu_only = {_INSIDE}.plugin:platform"
        )
    variables = _VARIABLES | {"VLLM_CACHE_ROOT": str(folder / "cache")}
    request = {"cases": cases, "niceness": niceness}
    return processes.run("vllm", f"{_INSIDE}.serve", request, folder, device=device, variables=variables)[0]


def succeeded(reply):
    if "failure" in reply:
        pytest.fail(reply["failure"], pytrace=False)
    return reply


def _kind(case):
    return case["model"].rpartition("/")[2]


@contextlib.contextmanager
def _rounded_to(narrow_dtype, names):
    """Has Transformers round the results of its modules of these names."""

    def round_result(module, inputs, result):
        return result.to(narrow_dtype).to(result.dtype) if module in chosen else None

    def note(parent, name, module):
        if name in names:
            chosen.add(module)

    chosen, hooks = set(), torch.nn.modules.module
    with (
        hooks.register_module_module_registration_hook(note),
        hooks.register_module_forward_hook(round_result),
    ):
        yield


def expected(case, reply, dtype):
    """Transformers' result. In bfloat16, it rounds to FP8 what vLLM keeps in that."""
    prompts = [prompt for prompts in case["rounds"] for prompt in prompts]
    if _kind(case) == "bert":
        return torch.cat(models.hidden_states(case["model"], prompts, dtype))
    narrow = ["wq_b", "k_norm"] if _kind(case) == "deepseek_v32" else []
    if "kv_cache_dtype" in case["settings"]:
        narrow += ["k_proj", "v_proj", "kv_a_layernorm"]
    is_e5m2 = case["settings"].get("kv_cache_dtype") == "fp8_e5m2"
    model = case["model"] + "/reference" * (_kind(case) == "kimi_k2")
    with _rounded_to(
        torch.float8_e5m2 if is_e5m2 else torch.float8_e4m3fn, narrow if dtype == torch.bfloat16 else ()
    ):
        return models.logprobs(model, prompts, reply["answers"], dtype)


def _expected_calls(case):
    """For each function, the number of the model's own layers that call it."""
    layers = dict.fromkeys(_CALLS.get(_kind(case), _PAGED), _layers_of(case["model"]))
    if shared := _config_of(case["model"]).get("num_kv_shared_layers"):
        layers["append_kv"] -= shared
    if "append_kv" in layers:
        is_sharded = "decode_context_parallel_size" in case["settings"]
        is_fused = _kind(case) in ("llama", "qwen3", "gemma4_text") and not is_sharded
        layers["fused append"] = layers["append_kv"] * is_fused
    if "prefill" in layers and "VLLM_BATCH_INVARIANT" in case["variables"]:
        layers["prefill"] = 0
    if "sparse" in layers:
        layers["invariant sparse"] = layers["sparse"] * ("VLLM_BATCH_INVARIANT" in case["variables"])
    return layers


def _is_draft(case, layer):
    """EAGLE's layer is numbered on from the model's."""
    return "draft" in layer or f"layers.{_layers_of(case['model'])}." in layer


def assert_served_by_attngen(case, reply):
    assert not succeeded(reply)["alarms"]
    calls = reply["calls"]
    for name, layers in _expected_calls(case).items():
        counts = [count for layer, count in calls.get(name, {}).items() if not _is_draft(case, layer)]
        assert len(counts) == layers and len(set(counts)) <= 1, f"{name}: {calls}"
    if drafter := case["settings"].get("speculative_config"):
        layers = _layers_of(drafter["model"])
        assert sum(_is_draft(case, layer) for layer in calls["paged_attention"]) == layers
        assert reply["metrics"]["vllm:spec_decode_num_accepted_tokens"] > 0
    if _kind(case) != "bert":
        assert reply["cached"][-1] > 0
    _assert_shares_prefixes_where_it_may(case, reply)


def _assert_shares_prefixes_where_it_may(case, reply):
    """In all layers without a window, once at least eight requests have one prefix."""
    sharing = {layer for layer in reply["calls"].get("shared_prefixes", ()) if not _is_draft(case, layer)}
    if len(case["rounds"]) < 3:  # a graph may be for eight requests all the same
        assert not reply["most_grouped"]
        assert not sharing or "VLLM_BATCH_INVARIANT" not in case["variables"]
        return
    kinds = _config_of(case["model"]).get("layer_types") or ["full_attention"] * _layers_of(case["model"])
    assert len(sharing) == kinds.count("full_attention"), reply["calls"]
    assert reply["most_grouped"] >= 0.75 * len(case["rounds"][-1])  # the first may end before the last begins
    assert reply["captured_sharing"] or not reply["replays"]


def assert_nothing_was_allocated(reply):
    allocations = succeeded(reply)["allocations"]
    assert allocations and not any(allocations.values()), allocations


def assert_matches_transformers(case, reply):
    assert_served_by_attngen(case, reply)
    models.assert_within_rounding(reply["rows"], functools.partial(expected, case, reply))


def error_of(case, reply):
    return models.distance(succeeded(reply)["rows"], expected(case, reply, torch.float32))


def assert_layer_checks_pass(reply):
    outcomes = succeeded(reply)["layers"]
    assert outcomes
    if failures := [f"{name}: {failure}" for name, failure in outcomes.items() if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
