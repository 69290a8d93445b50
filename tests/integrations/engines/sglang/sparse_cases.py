"""DeepSeek-V4, V4.1 and MiniMax-M3 in SGLang: what it is asked, and how its replies are judged."""

import re

from tests.integrations.engines import deepseek_v41, models, sparse_models
from tests.integrations.engines.deepseek_v41 import V41
from tests.integrations.engines.sglang import cases
from tests.integrations.engines.sparse_models import M3, V4

# Decodes cross the ends of a heavily compressed group, of a block and of a page.
PROMPTS = models.prompts(1, 37, 125, 764)
# The first starts at a page that ended within a chunk. The second follows the tokens that were decoded.
LATER = {"prompts": [PROMPTS[-1][:600] + PROMPTS[1][:9]], "continues": [3]}
_ROOM = {"context_length": 1024, "max_total_tokens": 16384, "chunked_prefill_size": 512}
# On a GPU, SGLang would give DeepSeek-V4's experts to FlashInfer, and tune that.
_NO_FLASHINFER = {"moe_runner_backend": "triton", "disable_flashinfer_autotune": True}
_OWN = {
    V4: {"swa_full_tokens_ratio": 1.0, "kv_cache_dtype": "fp8_e4m3", "disable_shared_experts_fusion": True}
    | _NO_FLASHINFER,
    M3: {"disable_shared_experts_fusion": True},
}
_OWN[V41] = _OWN[V4]
_DRAFTING = "TARGET_VERIFY", "draft DECODE", "draft DRAFT_EXTEND_V2"
CASES = {
    "deepseek_v4": cases.Case(V4, ["sparse EXTEND", "sparse DECODE"]),
    "deepseek_v4_chain": cases.Case(
        V4, [f"sparse {mode}" for mode in _DRAFTING], cases.CHAIN | {"speculative_algorithm": "EAGLE"}
    ),
    "deepseek_v41": cases.Case(V41, ["sparse EXTEND", "sparse DECODE"]),
    "minimax_m3": cases.Case(M3, ["paged_attention EXTEND", "paged_attention DECODE"]),
    "minimax_m3_chain": cases.Case(
        M3,
        [f"paged_attention {mode}" for mode in _DRAFTING],
        cases.CHAIN | {"speculative_algorithm": "STANDALONE"},
    ),
}


def request_for(case, folder, device):
    if case.kind == V41:
        model = deepseek_v41.save(folder / V41)
    else:  # SGLang reads MiniMax-M3's language model with Mixtral's class, which keeps the publisher's fields
        changes = {"model_type": "mixtral"} if case.kind == M3 else {}
        model = sparse_models.save(case.kind, folder / case.kind, **changes)
    arguments = {"model_path": model} | cases.arguments_on(device) | _ROOM | _OWN[case.kind] | case.arguments
    if case.has_drafts:
        arguments["speculative_draft_model_path"] = model
    tokens = {"tokens": 20 if device == "cuda" else 8}
    return {
        "arguments": arguments,
        "rounds": [{"prompts": PROMPTS} | tokens, LATER | tokens],
        "variables": {"SPARSE_MODEL": case.kind},
    }


def check(case, reply, device):
    answers, layers = (
        cases.answers_of(reply),
        (sparse_models.LAYERS | {V41: len(deepseek_v41.RATIOS)})[case.kind],
    )
    for call in case.calls:
        is_captured = case.has_graphs(device) and not call.endswith(" EXTEND")
        callers = [
            line
            for line in reply["calls"]
            if line.startswith(f"{call} graph:" if is_captured else f"{call}:")
        ]
        assert len(callers) == (1 if "draft" in call and case.kind == V4 else layers), (call, reply["calls"])
    choosing = {"block_maxima"} if case.kind == M3 else {"select", "paged_select"}
    assert choosing <= {line.split()[0] for line in reply["calls"]}
    assert not case.has_graphs(device) or re.search("Decode batch.*cuda graph: True", reply["log"])
    assert [answer["cached"] for answer in answers[-2:]] == [512, 768]
    if case.has_drafts:  # some were accepted, so later rows of a verification have been checked too
        verifications, tokens = (
            sum(a["verifications"] for a in answers),
            sum(len(a["tokens"]) - 1 for a in answers),
        )
        assert verifications < tokens
    cases.assert_quiet(reply)
    prompts, tokens = ([answer[name] for answer in answers] for name in ("prompt", "tokens"))
    found = [row for answer in answers for row in answer["logprobs"]]
    if case.kind == V41:
        deepseek_v41.assert_matches_reference(prompts, tokens, found, "fp4")
    else:
        sparse_models.assert_matches_transformers(case.kind, prompts, tokens, found, in_fp8=case.kind == V4)
