"""DeepSeek-V4 and MiniMax-M3 in vLLM on the kernels, with CUDA graphs."""

import pytest
from tests.integrations.engines.deepseek_v41 import V41
from tests.integrations.engines.sparse_models import M3, V4
from tests.integrations.engines.vllm import cases, sparse_cases

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

# Decodes cross the ends of a heavily compressed group, of a block and of a page.
LENGTHS, TOKENS = (7, 1, 122, 762, 33), 12
DECODES, BOTH = cases.graphs("FULL_DECODE_ONLY"), cases.graphs("FULL_AND_PIECEWISE")
CASES = {
    "deepseek-v4": (V4, BOTH | {"max_num_batched_tokens": 203}),
    "deepseek-v4.1": (V41, BOTH | {"max_num_batched_tokens": 203}),
    "deepseek-v4-drafts": (V4, DECODES | {"drafts": 2}),
    "minimax-m3": (M3, BOTH),
    "minimax-m3-drafts-fp8": (M3, DECODES | {"drafts": 2, "kv_cache_dtype": "fp8"}),
    "extra-deepseek-v4-bfloat16-invariant": (
        V4,
        DECODES | {"kv_cache_dtype": "bfloat16", "variables": {"VLLM_BATCH_INVARIANT": "1"}},
    ),
}


def engines(name, folder):
    return {name: sparse_cases.case(CASES[name][0], folder, LENGTHS, TOKENS, **CASES[name][1])}


@pytest.mark.parametrize("name", CASES)
def test_a_sparse_model_matches_transformers(served, name):
    case, reply = served(name)
    sparse_cases.assert_matches_transformers(case, reply)
    assert reply["replays"]
