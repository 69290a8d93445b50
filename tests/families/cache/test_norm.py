"""append_kv's norms against the modules of the models that have them."""

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import attngen

TOKENS, DIM, EPS = 50, 128, 1e-3
ROPE = attngen.rope.plain(DIM, TOKENS)

# Each model's module, and its weight as the manual says to pass it.
MODELS = {
    "qwen3": (Qwen3RMSNorm, lambda weight: weight),
    "gemma3": (Gemma3RMSNorm, lambda weight: weight.float() + 1),
    "gemma4": (Gemma4RMSNorm, lambda weight: weight.float()),
}


def heads(dtype):
    """q, k and v, with rows both far above and below EPS."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.randint(-8, 6, (TOKENS, 8, 1), generator=random).exp2()
    return (torch.randn(TOKENS, 8, DIM, generator=random) * sizes).to(dtype).split([4, 2, 2], dim=1)


def appended(q, k, v, **options):
    caches, slots = k.new_zeros(2, 1, *k.shape), torch.arange(TOKENS)
    q = attngen.append_kv(k, v, *caches, slot_mapping=slots, q=q.clone(), **options)
    return q, *caches[:, 0]


def assert_nearly_all_bits_agree(found, expected):
    """Sums in another order move a rare value across a tie. Rounding at another step would move a fifth."""
    torch.testing.assert_close(found, expected)
    assert (found != expected).float().mean() < 0.002


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_norms_round_as_the_model_does(model, dtype):
    module, as_passed = MODELS[model]
    q_norm, k_norm = (module(DIM, eps=EPS).to(dtype) for _ in "qk")
    q_norm.weight.copy_(torch.linspace(-2, 2, DIM))
    k_norm.weight.copy_(torch.linspace(3, 0.1, DIM))
    weights = {"q_norm_weight": as_passed(q_norm.weight), "k_norm_weight": as_passed(k_norm.weight)}
    q, k, v = heads(dtype)
    found = appended(q, k, v, norm_eps=EPS, **weights)
    assert_nearly_all_bits_agree(found[0], q_norm(q))
    assert_nearly_all_bits_agree(found[1], k_norm(k))
    assert torch.equal(found[2], v)


def test_values_get_the_norm_without_the_keys_weight():
    q, k, v = heads(torch.bfloat16)
    found = appended(q, k, v, norm_eps=EPS, k_norm_weight=torch.full((DIM,), 3.0), norm_v=True)
    assert_nearly_all_bits_agree(found[2], Gemma4RMSNorm(DIM, eps=EPS, with_scale=False)(v))


def test_the_norm_comes_before_rope():
    weight, positions = torch.linspace(0.1, 3, DIM), torch.arange(TOKENS)
    norm = {"norm_eps": EPS, "q_norm_weight": weight, "k_norm_weight": weight}
    normed = appended(*heads(torch.bfloat16), **norm)
    both = appended(*heads(torch.bfloat16), **norm, rope=ROPE, positions=positions)
    for found, unrotated in zip(both[:2], normed[:2], strict=True):
        assert torch.equal(found, attngen.rope.rotate(unrotated, ROPE, positions))
