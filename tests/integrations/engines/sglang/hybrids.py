"""Small random models with linear layers, their settings in SGLang, and what each must show."""

import dataclasses
import functools
import importlib
import json
import re
import sys

import safetensors.torch
import torch
from tests.integrations.engines import models
from tests.integrations.engines.sglang import cases

LAYERS = 2 * models.LAYERS  # every second has attention
GRID = 64  # of the states that the radix cache keeps

_LAYER_TYPES = {"num_hidden_layers": LAYERS, "layer_types": ["linear_attention", "full_attention"] * 2}
_QWEN = _LAYER_TYPES | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 128}
_CONFIGS = {
    "qwen3_5_text": _QWEN,
    "qwen3_next": _QWEN | {"num_experts": 2, "num_experts_per_tok": 2},
    "kimi_linear": {
        "num_hidden_layers": LAYERS,
        "first_k_dense_replace": LAYERS,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "initializer_range": 0.05,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2, 4],
            "num_heads": 2,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    },
    "nemotron_h": {
        "num_hidden_layers": LAYERS,
        "hybrid_override_pattern": "M*M*",
        "mamba_num_heads": 8,
        "n_groups": 2,
        "chunk_size": GRID,
        "time_step_min": 1e-9,  # Transformers takes it for a limit, and SGLang does not
        "rescale_prenorm_residual": False,
    },
    "granitemoehybrid": _LAYER_TYPES
    | {
        "mamba_n_heads": 8,
        "mamba_d_state": 128,
        "mamba_chunk_size": GRID,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 0.125,
    },
}
# SGLang reads these, which published checkpoints have.
_PUBLISHED = {
    "qwen3_5_text": {"full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2},
    "kimi_linear": {"mla_use_nope": True},
    "nemotron_h": {"mamba_n_groups": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}
_TRITON_MIXING = r"\.fla\.|attention\.linear\.|gdn|kda|causal_conv|ssd|ssm|scatter_with_mask"
_MIXERS = {"nemotron_h": "mamba2", "granitemoehybrid": "mamba2"}
_ARGUMENTS = {
    "chunked_prefill_size": 2 * GRID,
    "max_mamba_cache_size": 40,  # or it takes a share of all memory
    "mamba_radix_cache_strategy": "extra_buffer",
    "mamba_track_interval": GRID,
    # For Nemotron-H, SGLang would pick and tune FlashInfer's kernels for experts, though there are none.
    "moe_runner_backend": "triton",
    "disable_flashinfer_autotune": True,
}

# The second passes a tracked state while it generates. The third is cut, and has one inside its last chunk.
PROMPTS = models.prompts(1, GRID - 4, 150)
_LATER = [PROMPTS[2][:140] + PROMPTS[1][:9]]


@dataclasses.dataclass
class Hybrid:
    kind: str
    arguments: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)

    @property
    def has_drafts(self):
        return "speculative_num_steps" in self.arguments

    def but(self, **arguments):
        return dataclasses.replace(self, arguments=self.arguments | arguments)


GDN, KDA, MAMBA2 = Hybrid("qwen3_5_text"), Hybrid("kimi_linear"), Hybrid("nemotron_h")
_UNTRACKED = {"mamba_radix_cache_strategy": "no_buffer"}
CASES = {
    "gdn": GDN.but(page_size=16),
    "gdn_tree": GDN.but(**cases.TREE, speculative_algorithm="NEXTN"),
    "qwen3_next_deterministic": Hybrid("qwen3_next", {"enable_deterministic_inference": True}),
    "kda": KDA.but(mamba_ssm_dtype="bfloat16"),
    "kda_tree": KDA.but(**cases.TREE),
    "mamba2_chain": MAMBA2.but(**cases.CHAIN),
    "granite": Hybrid("granitemoehybrid", {"mamba_ssm_dtype": "float16"} | _UNTRACKED),
}
MIXED = MAMBA2.but(enable_mixed_chunk=True)


def _import_without_kernels(kind):
    """Transformers would hand CPU tensors to these packages, if it found them at its import."""
    hidden = [name for name in ("fla", "causal_conv1d", "mamba_ssm") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    name = kind.removesuffix("_text")
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    for name in hidden:
        del sys.modules[name]


def _rewrite(folder, config, change):
    """`change(name, values)` edits each weight in place."""
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    # Transformers saves Kimi's dense layers under the name of its experts.
    weights = {name.replace(".block_sparse_moe.", ".mlp."): values for name, values in weights.items()}
    for name, values in weights.items():
        change(name, values)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights


def _save(case, folder):
    def change(name, values):
        if name.endswith("A_log"):  # from heads that remember a whole prompt to those that forget soon
            values.view(-1).copy_(torch.linspace(-4, 1, values.numel()))
        elif name.endswith("dt_bias"):
            values.normal_(-2, 0.5)
        elif "conv1d" in name:
            values.normal_(0, 0.5)
        elif name.endswith((".D", "norm.weight")):
            values.add_(0.2 * torch.randn(values.shape))
        elif "expert" in name:  # SGLang runs it without them
            values.zero_()
        elif "embed" in name:  # so that the last token alone often foretells the next
            values.normal_(0, 3)

    _import_without_kernels(case.kind)
    models.save(case.kind, folder, **_CONFIGS[case.kind] | case.config)
    return _rewrite(folder, _PUBLISHED.get(case.kind, {}), change)


def _save_draft(weights, folder):
    """A Llama that guesses from the last token, with the model's embeddings and head."""
    embeddings = next(values for name, values in weights.items() if "embed" in name)
    taken = {"model.embed_tokens.weight": embeddings, "lm_head.weight": weights["lm_head.weight"]}

    def change(name, values):
        if name in taken:
            values.copy_(taken[name])
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            values.zero_()

    models.save("llama", folder, num_hidden_layers=1)
    _rewrite(folder, {}, change)
    return str(folder)


def _save_own_draft(weights, folder):
    """Qwen3.5's further layer for drafts, which here passes on the last token's embedding."""
    width, layer = weights["lm_head.weight"].shape[1], "layers.1."
    added = {
        f"mtp.layers.0.{name.partition(layer)[2]}": 0 * x for name, x in weights.items() if layer in name
    }
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    added |= {f"mtp.{name}.weight": torch.zeros(width) for name in norms}
    added["mtp.fc.weight"] = torch.eye(width, 2 * width)
    safetensors.torch.save_file(weights | added, folder / "model.safetensors", {"format": "pt"})


def request_for(case, folder, device):
    weights = _save(case, folder)
    arguments = {"model_path": str(folder)} | cases.arguments_on(device) | _ARGUMENTS | case.arguments
    if arguments.get("speculative_algorithm") == "NEXTN":
        _save_own_draft(weights, folder)
    elif case.has_drafts:
        arguments["speculative_algorithm"] = "STANDALONE"
        arguments["speculative_draft_model_path"] = _save_draft(weights, folder / "draft")
    rounds = [{"prompts": PROMPTS}, {"prompts": _LATER, "continues": [1]}]
    if arguments.get("enable_deterministic_inference"):
        rounds[1] = {"prompts": PROMPTS[1:2]}
    # SGLang does not mix requests that ask for log-probabilities.
    options = {"tokens": 20 if device == "cuda" else 10, "has_logprobs": case != MIXED}
    return {"arguments": arguments, "rounds": [request | options for request in rounds], "variables": {}}


def _assert_served_by_attngen(case, reply, modes, device):
    answers, calls, mixer = cases.answers_of(reply), reply["calls"], _MIXERS.get(case.kind, "delta_rule")
    for mode in modes:
        mode += " graph" * (device == "cuda" and mode in ("DECODE", "TARGET_VERIFY"))
        counts = {calls.get(f"{name} {mode}:{layer}") for name in ("causal_conv", mixer) for layer in (0, 2)}
        assert len(counts) == 1 and None not in counts, (mode, calls)
        attending = {line.rpartition(":")[2] for line in calls if re.fullmatch(rf"\w+ {mode}:\d", line)}
        assert attending == {"0", "1", "2", "3"}, (mode, calls)

    def total(start):
        return sum(count for line, count in calls.items() if line.startswith(start))

    has_prompt_graphs = "cuda_graph_bs_prefill" in case.arguments  # they hold the norms, but not the mixers
    assert total("gated_norm ") == total(f"{mixer} ") or (has_prompt_graphs and total("gated_norm "))
    assert reply["triton"] and not [name for name in reply["triton"] if re.search(_TRITON_MIXING, name)]
    if device == "cuda":  # a replay makes no call for the probe to note
        assert re.search("Decode batch.*cuda graph: True", reply["log"])
    cases.assert_quiet(reply)
    return [answer["prompt"] for answer in answers], [answer["tokens"] for answer in answers]


def check(case, reply, device):
    modes = "EXTEND", "TARGET_VERIFY" if case.has_drafts else "DECODE"
    prompts, tokens = _assert_served_by_attngen(case, reply, modes, device)
    answers = reply["answers"]
    found = [row for answer in answers for row in answer["logprobs"]]
    models.assert_within_rounding(found, functools.partial(models.logprobs, reply["model"], prompts, tokens))

    cached = [answer["cached"] for answer in answers[len(PROMPTS) :]]
    if case.arguments.get("enable_deterministic_inference"):
        assert answers[-1]["logprobs"] == answers[1]["logprobs"]  # alone, and in a batch
        assert cached == [0] and "invariant delta_rule" in reply["calls"]
    elif _UNTRACKED.items() <= case.arguments.items():
        assert cached[1] > GRID  # the state that a request ended with
    else:
        assert cached[0] >= GRID == cached[1]  # from within a prompt, and from within an answer
    if case.has_drafts:  # some were accepted, and some not
        assert "copy_batch outside" in reply["calls"]
        generated = sum(len(answer["tokens"]) - 1 for answer in answers)
        assert generated / 3 < sum(answer["verifications"] for answer in answers) < generated


def check_mixed(reply, device):
    prompts, tokens = _assert_served_by_attngen(MIXED, reply, ["MIXED", "DECODE"], device)
    cases.assert_best_within_rounding(reply["model"], prompts, tokens)
