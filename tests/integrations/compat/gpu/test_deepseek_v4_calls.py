"""The engines' calls for DeepSeek-V4, on the kernels."""

from tests.integrations.compat.test_deepseek_v4_calls import (  # noqa: F401
    test_a_decode_step_of_sglang,
    test_a_decode_step_of_vllm,
    test_sglangs_call_for_few_heads,
    test_sglangs_logits_in_bfloat16,
    test_sglangs_mega_attention,
    test_the_logits_of_both_engines,
    test_the_logits_over_candidate_blocks,
    test_the_prompts_of_both_engines,
)
