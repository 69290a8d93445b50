"""The examples that use a whole layer."""

import torch
from tests.integrations.layer.generation_cases import check_greedy_tokens, example


def test_the_generation_loop_picks_the_tokens_of_transformers(device):
    check_greedy_tokens(device, torch.bfloat16)


def test_a_deepseek_layer_matches_the_reference_for_prompts_and_in_a_graph(cuda, capsys):
    deepseek = example("deepseek_layer")
    deepseek.main(deepseek.Sizes(), [3006, 700], "cuda")
    assert "Lengths [3010, 704]" in capsys.readouterr().out
