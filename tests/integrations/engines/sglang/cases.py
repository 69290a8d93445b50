"""The models and settings that SGLang is started with, on the CPU and on a GPU, and what each must show."""

import dataclasses
import functools
import json
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tests.integrations.engines import models, processes
from tests.integrations.engines.sglang import derived, media
from tests.support.paths import ROOT

_CACHE = (
    ROOT / "build/out/sglang-cache"
)  # all engines share it, as Triton takes longer to compile than they run
_VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
_ARGUMENTS = {
    "attention_backend": "attngen",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "context_length": 512,
    "max_total_tokens": 4096,
    "max_running_requests": 8,
    "chunked_prefill_size": 64,
    "disable_overlap_schedule": True,
    "disable_prefill_cuda_graph": True,
    "grammar_backend": "none",
    "sampling_backend": "pytorch",
    "host": "127.0.0.1",
    "log_level": "info",
    "decode_log_interval": 1,
}
_ON_DEVICE = {
    "cpu": {"device": "cpu", "mem_fraction_static": 0.9},
    "cuda": {"device": "cuda", "mem_fraction_static": 0.9, "cuda_graph_bs_decode": [1, 4]},  # most are padded
}

# SGLang's Llama 4 needs its CUDA kernel for RoPE, so these settings slow every rotation to a standstill.
_NO_ROTATION = {"factor": 1e9, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_NO_ROTATION |= {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 1}
_CONFIGS = {
    "llama4_text": {
        "attention_chunk_size": 48,
        "rope_parameters": _NO_ROTATION,
        "use_qk_norm": False,
        "interleave_moe_layer_step": models.LAYERS + 1,
        "intermediate_size_mlp": 256,
    },
    # SGLang reads these, which published checkpoints have.
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "bert": {"position_embedding_type": "absolute"},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gemma4_text": {"head_dim": 256, "hidden_size_per_layer_input": 0},
    "deepseek_v3": {"moe_layer_freq": 1},
    "deepseek_v32": {"moe_layer_freq": 1, "index_apply_hadamard": False},  # that rotation is a CUDA kernel
}

# The third is cut into chunks. The fourth comes later, and finds its start in the cache.
PROMPTS = models.prompts(1, 37, 150)
PROMPTS.append(PROMPTS[-1][:140] + PROMPTS[1][:9])

# The first leaves the prefix in the cache. On a GPU they are enough for the library to share it.
SHARERS = {
    "cpu": models.with_one_prefix(*models.prompts(260, seed=4), 1 + 8),
    "cuda": models.with_one_prefix(*models.prompts(1100, seed=4), 1 + 32),
}
_ROOM_FOR_SHARERS = {"context_length": 2048, "max_total_tokens": 8192, "max_running_requests": 32}


@dataclasses.dataclass
class Case:
    kind: str
    calls: list[str]  # as the probe notes them. Every layer must make each
    arguments: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    variables: dict = dataclasses.field(default_factory=dict)
    served_as: str | None = None  # one of `derived.MODELS`
    sharing_layers: int | None = None  # asks for a round of requests with one long prefix

    @property
    def has_drafts(self):
        return "speculative_num_steps" in self.arguments

    def has_graphs(self, device):
        return device == "cuda" and not self.arguments.get("disable_decode_cuda_graph")

    def but(self, **arguments):
        return dataclasses.replace(self, arguments=self.arguments | arguments)


def _paged(*modes):
    return [f"paged_attention {mode}" for mode in modes]


_PLAIN = _paged("EXTEND", "DECODE")
_DRAFTING = "TARGET_VERIFY", "draft DECODE", "draft DRAFT_EXTEND_V2"
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 8}
_WHOLE_PROMPTS = {"chunked_prefill_size": -1}
_MEDIA = _WHOLE_PROMPTS | {"skip_tokenizer_init": False, "enable_multimodal": True}

CASES = {
    "llama": Case("llama", _PLAIN),
    "qwen3": Case("qwen3", [*_PLAIN, "fused append_kv EXTEND", "fused append_kv DECODE"]),
    "gemma2": Case("gemma2", _PLAIN, {"page_size": 16}, sharing_layers=1),
    "gpt_oss": Case("gpt_oss", _PLAIN, {"page_size": 4}),
    "llama4": Case("llama4_text", _PLAIN, config={"head_dim": 512}),
    "bert": Case(
        "bert", _paged("EXTEND"), _WHOLE_PROMPTS | {"is_embedding": True, "disable_radix_cache": True}
    ),
    "gemma3": Case("gemma3", _PLAIN, _MEDIA | {"mm_attention_backend": "attngen"}),
    "whisper": Case("whisper", _PLAIN, _MEDIA | {"context_length": None}),
    "deterministic": Case("gemma2", _PLAIN, {"enable_deterministic_inference": True}),
    "deterministic_with_cuts": Case("llama", _PLAIN, {"enable_deterministic_inference": True}),
    "chain": Case("llama", _paged("EXTEND", *_DRAFTING), CHAIN, sharing_layers=2),
    "tree": Case("gpt_oss", _paged("EXTEND", *_DRAFTING), TREE | {"page_size": 4}),
    "deepseek_v3": Case(
        "deepseek_v3",
        ["attention EXTEND", "decode EXTEND", "decode DECODE"],
        {"page_size": 16},
        # Prefixes from this length on are expanded, in chunks of that many tokens.
        variables={"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "100", "SGLANG_MAX_KV_CHUNK_CAPACITY": "96"},
        sharing_layers=2,
    ),
    "deepseek_v3_tree": Case(
        "deepseek_v3", [*(f"decode {mode}" for mode in _DRAFTING), "sparse TARGET_VERIFY"], TREE
    ),
    "deepseek_v32": Case("deepseek_v32", ["sparse EXTEND", "sparse DECODE"]),
}
# Its rows have FP8 with scales, as do the indexer's keys in either case.
CASES["deepseek_v32_chain"] = Case(
    "deepseek_v32", [f"sparse {mode}" for mode in _DRAFTING], CHAIN | {"kv_cache_dtype": "fp8_e4m3"}
)
CASES["deepseek_v32_deterministic"] = CASES["deepseek_v32"].but(enable_deterministic_inference=True)
CASES["baichuan"] = Case(
    "llama",
    _PLAIN,
    config={"num_key_value_heads": 4, "head_dim": 64, "rope_parameters": _NO_ROTATION},
    served_as="baichuan",
)
MAIN_NAMES = "llama", "qwen3", "gemma2", "gpt_oss", "bert", "chain", "tree", "deepseek_v3", "deepseek_v32"
# These run only on a GPU, where each has cores of its own.
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 512}
_DRAFTED = dataclasses.replace(CASES["chain"], sharing_layers=None)
FURTHER_CASES = {
    "gemma4": Case("gemma4_text", _PLAIN),
    "kimi": dataclasses.replace(
        CASES["deepseek_v3"].but(enable_multimodal=False, mm_attention_backend="attngen"),
        config={
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        served_as="kimi",
        sharing_layers=None,
    ),
    "deepseek_v3_deterministic": Case(
        "deepseek_v3", ["decode EXTEND", "decode DECODE"], {"enable_deterministic_inference": True}
    ),
    "eagle": _DRAFTED.but(**TREE, speculative_algorithm="EAGLE", page_size=4),
    "eagle3": _DRAFTED.but(**TREE, speculative_algorithm="EAGLE3"),
}
SHARDED = Case(
    "deepseek_v3",
    ["attention EXTEND", "decode DECODE"],
    {"tp_size": 2, "dcp_size": 2, "page_size": 4},
    variables={"SGLANG_CPU_OMP_THREADS_BIND": "0|1"},
)
FP8 = CASES["llama"].but(kv_cache_dtype="fp8_e4m3")
E5M2 = CASES["llama"].but(kv_cache_dtype="fp8_e5m2")
MIXED = Case("llama", _paged("MIXED"), {"enable_mixed_chunk": True})


def _save(case, folder):
    if case.kind in media.KINDS:
        return media.KINDS[case.kind].save(folder)
    model = models.save(case.kind, folder, **_CONFIGS.get(case.kind, {}) | case.config)
    if case.kind == "deepseek_v32":  # releases of Transformers disagree on the names in this list
        config = json.loads((folder / "config.json").read_text())
        del config["layer_types"]
        (folder / "config.json").write_text(json.dumps(config))
    if case.kind == "gpt_oss":  # SGLang runs it without its experts
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        weights = {name: values * ("experts.down_proj" not in name) for name, values in weights.items()}
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model


def _save_cache_scales(path):
    scales = {"dtype": "float8_e4m3fn", "scaling_factor": {0: {0: 0.03, 1: 0.37}}}  # by rank and layer
    path.write_text(json.dumps({"model_type": "llama", "kv_cache": scales}))
    return str(path)


def arguments_on(device):
    return _ARGUMENTS | _ON_DEVICE[device]


def request_for(case, folder, device):
    model = _save(case, folder)
    served = derived.MODELS[case.served_as](model) if case.served_as else model
    arguments = {"model_path": served} | arguments_on(device) | case.arguments
    if case.has_drafts:
        algorithm = arguments.setdefault("speculative_algorithm", "STANDALONE")
        arguments["speculative_draft_model_path"] = derived.DRAFTS[algorithm](model)
    rounds = [{"prompts": PROMPTS[:-1]}, {"prompts": PROMPTS[-1:]}]
    if case.kind in media.KINDS:
        rounds = [media.KINDS[case.kind].request(folder)]
    if arguments.get("enable_deterministic_inference"):
        rounds += [{"prompts": PROMPTS[2:3]}, {"prompts": PROMPTS[1:2]}]
    if case.sharing_layers is not None:
        rounds += [{"prompts": SHARERS[device][:1]}, {"prompts": SHARERS[device][1:]}]
        arguments |= _ROOM_FOR_SHARERS | ({"cuda_graph_bs_decode": [1, 4, 32]} if device == "cuda" else {})
    if case.kind == "llama" and arguments.get("kv_cache_dtype") == "fp8_e4m3":
        arguments["quantization_param_path"] = _save_cache_scales(folder / "scales.json")
    if case.kind != "bert":
        tokens = 20 if device == "cuda" or case == MIXED else 9 if case.has_drafts else 4
        # SGLang does not mix requests that ask for log-probabilities.
        rounds = [request | {"tokens": tokens, "has_logprobs": case != MIXED} for request in rounds]
    return {"arguments": arguments, "rounds": rounds, "variables": case.variables}


def run(requests, folder, device):
    """Each reply gains its model's folder."""
    variables = _VARIABLES | {"SGLANG_CACHE_DIR": os.environ.get("SGLANG_CACHE_DIR", str(_CACHE))}
    variables |= {"SGLANG_USE_CPU_ENGINE": "1"} if device == "cpu" else {}
    module = "tests.integrations.engines.sglang.server"
    replies, log = processes.run(
        "sglang", module, {"cases": requests}, folder, device=device, variables=variables
    )
    return {
        name: {"log": log, "model": requests[name]["arguments"]["model_path"]} | replies[name]
        for name in replies
    }


def answers_of(reply):
    if "answers" not in reply:
        pytest.fail(f"SGLang gave no answer:\n{reply['log'][-8000:]}", pytrace=False)
    return reply["answers"]


def _found_and_expected(case, reply):
    """The second is a function of Transformers' dtype."""
    answers, model = answers_of(reply)[: len(PROMPTS)], reply["model"]
    if case.kind == "bert":  # SGLang gives the first token's state, with a length of 1

        def embeddings(dtype):
            first = [states[0] for states in models.hidden_states(model, PROMPTS, dtype)]
            return torch.nn.functional.normalize(torch.stack(first))

        return answers, embeddings
    found, tokens = [row for answer in answers for row in answer["logprobs"]], [a["tokens"] for a in answers]
    if case.kind in media.KINDS:
        return found, functools.partial(media.KINDS[case.kind].logprobs, model, tokens)
    if case.served_as:
        model = Path(model).parent
    logprobs = derived.logprobs_with_alibi if case.served_as == "baichuan" else models.logprobs
    return found, functools.partial(logprobs, model, PROMPTS, tokens)


def error_of(case, reply):
    found, expected = _found_and_expected(case, reply)
    return models.distance(found, expected(torch.float32))


def assert_served_by_attngen(case, reply, device):
    answers_of(reply)
    for call in case.calls:
        is_captured = case.has_graphs(device) and not call.endswith((" EXTEND", "MIXED"))
        start = f"{call} graph:" if is_captured else f"{call}:"
        counts = [count for line, count in reply["calls"].items() if line.startswith(start)]
        layers = models.LAYERS * (2 if case.kind in ("whisper", "gemma4_text") else 1)
        assert len(counts) == layers and len(set(counts)) == 1, (call, reply["calls"])
    if case.has_graphs(device) and case.kind != "bert":  # a replay makes no call for the probe to note
        assert re.search("Decode batch.*cuda graph: True", reply["log"])


def check(case, reply, device):
    assert_served_by_attngen(case, reply, device)
    models.assert_within_rounding(*_found_and_expected(case, reply))

    answers = reply["answers"]
    if case.arguments.get("enable_deterministic_inference"):
        assert answers[-1]["logprobs"] == answers[1]["logprobs"]  # alone, and in a batch
        assert answers[-2]["logprobs"] == answers[2]["logprobs"]  # mostly from the cache, and in chunks
        assert bool(answers[-2]["cached"]) == (case.kind != "gemma2")  # which has windows
        assert ("invariant sparse" in reply["calls"]) == (case.kind == "deepseek_v32")
        assert ("hopper paged_attention" in reply["calls"]) == (case.kind == "llama")
    elif case.kind not in ("bert", *media.KINDS):
        assert answers[-1]["cached"] >= 64
    _check_sharing(case, reply, device)
    if case.has_drafts:  # some were accepted, so later rows of a verification have been checked too
        assert sum(a["verifications"] for a in answers) < sum(len(a["tokens"]) - 1 for a in answers)
    if case.kind == "gemma3":
        assert reply["calls"]["attention outside"] % models.LAYERS == 0  # the vision encoder's
    if case.kind == "deepseek_v32":
        assert {"select outside", "paged_select outside"} <= reply["calls"].keys()
        assert not [line for line in reply["calls"] if line.startswith("allocating")]
    assert_quiet(reply)


def _check_sharing(case, reply, device):
    """Steps of at least eight requests have it, in the layers without a window."""
    if case.sharing_layers is None:
        may_have_eight = device == "cuda" or case.has_drafts  # with padding, or a tree's branches
        assert may_have_eight or not any("shared " in line for line in reply["calls"])
        return
    for mode in _DRAFTING if case.has_drafts else ["DECODE"]:
        start = f"shared {mode} graph:" if case.has_graphs(device) else f"shared {mode}:"
        layers = [line for line in reply["calls"] if line.startswith(start)]
        assert len(layers) == case.sharing_layers, (start, reply["calls"])
    prompts, answers = SHARERS[device][1::7], reply["answers"][1 - len(SHARERS[device]) :: 7]
    found, tokens = [row for a in answers for row in a["logprobs"]], [a["tokens"] for a in answers]
    models.assert_within_rounding(found, functools.partial(models.logprobs, reply["model"], prompts, tokens))


def assert_quiet(reply):
    for alarm in ("results are not valid", "called a synchronizing CUDA operation"):
        assert not [line for line in reply["log"].splitlines() if alarm in line]


def check_mixed(reply, device):
    assert_served_by_attngen(MIXED, reply, device)
    assert_best_within_rounding(reply["model"], PROMPTS, [answer["tokens"] for answer in reply["answers"]])
    assert_quiet(reply)


def assert_best_within_rounding(model, prompts, tokens):
    """With only tokens to go by, each must be Transformers' best, or within rounding of it."""
    exact, rounded = (
        models.logprobs(model, prompts, tokens, dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    shortfall = exact.amax(1) - exact.gather(1, torch.tensor(tokens).view(-1, 1))[:, 0]
    assert shortfall.max() <= 2 * (rounded - exact).abs().max()
