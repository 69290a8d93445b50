"""examples/deepseek_layer.py on the CPU path."""

from functools import partial

import torch
from tests.integrations.layer.generation_cases import example
from tests.integrations.layer.layer_oracle import assert_right, dense

import attngen

SIZES = {"hidden": 256, "q_rank": 128, "heads": 4, "index_heads": 8, "topk": 32}


def test_it_passes_its_own_checks(capsys):
    deepseek = example("deepseek_layer")
    deepseek.main(deepseek.Sizes(**SIZES), [62, 20], "cpu")
    assert "Lengths [66, 24]" in capsys.readouterr().out


def test_chunks_and_decode_steps_attend_the_best_earlier_tokens():
    """The scores and the attention are worked out here from each token's projections, with no cache."""
    torch.manual_seed(0)
    deepseek = example("deepseek_layer")
    layer, table = deepseek.Layer(deepseek.Sizes(**SIZES), 3, "cpu"), torch.tensor([[2, 0]]).int()
    x, steps = torch.randn(90, 256).bfloat16(), []
    for start, end in ((0, 50), (50, 88), (88, 89), (89, 90)):
        prompts = [end - start] if end - start > 1 else []
        steps.append(layer(x[start:end], attngen.Batch.from_lengths(table, [end], prompts)))
    qkv, slots, heads = (
        torch.cat([getattr(step, name) for step in steps]) for name in ("qkv", "slots", "heads")
    )

    numbers = torch.arange(90)
    chosen = (slots[:, :, None] == table[0, numbers // 64] * 64 + numbers % 64).any(1)
    _, q, k, weights = layer.project(x, numbers.int())
    q, k = (values.double() * scales[..., None] for values, scales in (q, attngen.indexer.quantize(k)))
    scores = (
        ((q @ k.T).relu() * weights[..., None]).sum(1).masked_fill(numbers > numbers[:, None], -torch.inf)
    )
    assert torch.equal(chosen.sum(1), (numbers + 1).clamp(max=32))
    worst_chosen, best_other = (
        scores.where(chosen, torch.inf).amin(1),
        scores.where(~chosen, -torch.inf).amax(1),
    )
    assert (worst_chosen >= best_other - 1e-5).all()
    assert_right(heads, partial(dense, layer.attention, qkv, 90, visible=chosen))
