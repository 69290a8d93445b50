"""The engines' calls for DeepSeek-V4, on the kernels."""

from tests.integrations.compat.test_deepseek_v4_calls import (  # noqa: F401
    test_a_decode_step_of_sglang,
    test_a_decode_step_of_vllm,
    test_the_logits_of_both_engines,
    test_the_logits_over_candidate_blocks,
    test_the_prompts_of_both_engines,
)
