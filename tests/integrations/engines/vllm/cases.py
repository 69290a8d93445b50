"""What vLLM is asked to serve, on the CPU and on a GPU, and how its replies are judged."""

import contextlib
import functools
import json

import pytest
import safetensors.torch
import torch
import transformers
from tests.integrations.engines import models, processes

_INSIDE = f"{__package__}.inside"
_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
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
    "deepseek_v32": ("sparse", "paged_select", "select"),
}
_ENCODER = {
    "runner": "pooling",
    "skip_tokenizer_init": False,
    "pooler_config": {"task": "token_embed", "use_activation": False},
    "max_model_len": 1024,
    "max_num_batched_tokens": 1024,
}


@functools.cache
def checkpoint(kind, folder, **changes):
    saved = models.save(kind, folder / kind, **changes)
    if kind == "bert":  # vLLM's pooling needs a tokenizer
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, models.VOCABULARY))]
        transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(saved)
    if kind == "deepseek_v32":  # releases of Transformers disagree on its names, and the real model has none
        config = json.loads((path := folder / kind / "config.json").read_text())
        config.pop("layer_types", None)
        path.write_text(json.dumps(config))
    if kind == "gpt_oss":  # the engine runs it without its experts
        path = f"{saved}/model.safetensors"
        weights = safetensors.torch.load_file(path)
        weights = {name: weight * ("experts.down_proj" not in name) for name, weight in weights.items()}
        safetensors.torch.save_file(weights, path, {"format": "pt"})
    return saved


def case(kind, folder, lengths, tokens, *, drafts=0, variables=(), layers=False, **settings):
    """The longest prompt takes several chunks, and a second round hits it in the prefix cache."""
    prompts = models.prompts(*lengths)
    if "decode_context_parallel_size" in settings:  # for ranks that would otherwise hold the same head
        model = checkpoint(kind, folder / "one-kv-head", num_key_value_heads=1)
    else:
        model = checkpoint(kind, folder)
    if kind == "bert":
        return {"model": model, "rounds": [prompts], "settings": _ENCODER | settings}
    if drafts:
        settings["speculative_config"] = {
            "method": "draft_model",
            "model": checkpoint("llama", folder),
            "attention_backend": "ATTNGEN",
            "num_speculative_tokens": drafts,
        }
    if drafts and kind != "llama":  # a stranger's drafts would never be accepted
        forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": drafts}
        settings["speculative_config"] |= forced
    rounds = [prompts, [max(prompts, key=len) + prompts[0]]]
    more = {"tokens": tokens, "settings": settings, "variables": dict(variables), "layers": layers}
    return {"model": model, "rounds": rounds, **more}


def serve(cases, folder, device):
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
    request = {"cases": cases}
    return processes.run("vllm", f"{_INSIDE}.serve", request, folder, device=device, variables=variables)[0]


def succeeded(reply):
    if "failure" in reply:
        pytest.fail(reply["failure"], pytrace=False)
    return reply


def _kind(case):
    return case["model"].rpartition("/")[2]


@contextlib.contextmanager
def _rounded_to_fp8(names):
    """Has Transformers round the results of its modules of these names."""

    def round_result(module, inputs, result):
        return result.to(torch.float8_e4m3fn).to(result.dtype) if module in chosen else None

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
    with _rounded_to_fp8(narrow if dtype == torch.bfloat16 else ()):
        return models.logprobs(case["model"], prompts, reply["answers"], dtype)


def assert_served_by_attngen(case, reply):
    assert not succeeded(reply)["alarms"]
    calls = reply["calls"]
    for name in _CALLS.get(_kind(case), _PAGED):
        assert sum("draft" not in layer for layer in calls.get(name, ())) == models.LAYERS, f"{name}: {calls}"
    if "speculative_config" in case["settings"]:
        assert sum("draft" in layer for layer in calls["paged_attention"]) == models.LAYERS
        assert reply["metrics"]["vllm:spec_decode_num_accepted_tokens"] > 0
    if _kind(case) != "bert":
        assert reply["cached"][-1] > 0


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
