"""Small random hybrid models in bfloat16.

Against the model in float32, attngen may be at most twice as far off as Transformers' own code in bfloat16.
"""

import copy

import pytest
import torch


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h"])
def test_in_one_pass_and_step_by_step(device, kind):
    # Imported here, so that other tests don't wait for Transformers.
    from tests.integrations.linear import hybrid_models
    from tests.support import small_models

    eager = hybrid_models.build(kind).to(device, torch.bfloat16)
    ours, exact = small_models.on_attngen(eager), copy.deepcopy(eager).float()
    given = small_models.inputs("left", 150, device)
    expected = hybrid_models.logits_in_pieces(exact, given, [150])
    for lengths in ([150], [110, 1, 1, 35, 1, 1, 1]):
        with hybrid_models.counted_calls(ours) as counts:
            results = [hybrid_models.logits_in_pieces(model, given, lengths) for model in (ours, eager)]
        assert counts == hybrid_models.calls_of(ours, len(lengths))
        error, baseline = ((logits.float() - expected).norm(dim=-1) for logits in results)
        assert error.mean() <= 2 * baseline.mean() and error.max() <= 2 * baseline.max()
