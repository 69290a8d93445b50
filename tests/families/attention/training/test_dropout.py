"""What dropout drops, seen through uniform weights and values that are the identity."""

import pytest
import torch

import attngen

KEYS = 256


def weights(rate, **options):
    """[batch, heads, queries, keys], times the number of keys."""
    q, v = torch.zeros(2, KEYS, 4, 1), torch.eye(KEYS)[None, :, None].expand(2, -1, 4, -1)
    return attngen.attention(q, q, v, dropout=rate, **options).transpose(1, 2) * KEYS


def seed(value):
    return {"dropout_seed": torch.tensor([value])}


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_weights_go_independently_at_the_rate_and_the_others_make_up_for_them(rate):
    found, other = weights(rate, **seed(0)), weights(rate, **seed(1))
    torch.testing.assert_close(found[found != 0].unique(), torch.tensor([1 / (1 - rate)]))
    noise, other_noise = ((x - 1) * ((1 - rate) / rate) ** 0.5 for x in (found, other))  # of variance 1
    products = [noise, noise * other_noise, noise * noise.mT.tril(-1)]
    products += [noise * noise.roll(lag, axis) for axis in (2, 3) for lag in (1, 2, 8, 64)]
    products += [noise * noise.roll(1, axis) for axis in (0, 1)]
    products += [noise * noise.roll(1, 2) * noise.roll(1, 3) * noise.roll((1, 1), (2, 3))]
    assert max(float(x.sum().abs()) for x in products) < 5 * noise.numel() ** 0.5
    for axis in (2, 3):
        assert 0.85 < float(noise.sum(axis).var()) / KEYS < 1.15


def test_torch_s_generator_gives_the_seed():
    torch.manual_seed(5)
    first, second = weights(0.5), weights(0.5)
    torch.manual_seed(5)
    assert weights(0.5).equal(first) and not second.equal(first)


def test_the_lse_counts_every_weight():
    q = torch.randn(1, 9, 2, 8)
    lses = [attngen.attention(q, q, q, dropout=rate, return_softmax="lse")[1] for rate in (0.5, None)]
    assert lses[0].equal(lses[1])


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.bfloat16, {"dropout": 1.0}, "dropout must be from 0 to 0.999"),
        (torch.bfloat16, {"dropout_seed": torch.tensor([1.0])}, "dropout_seed must be int64"),
        (torch.bfloat16, {"skip_softmax": 1.0}, "dropout and skip_softmax exclude each other"),
        (torch.float8_e4m3fn, {}, "dropout needs a q of 16 bits"),
    ],
)
@pytest.mark.usefixtures("library_dir")
def test_the_library_and_the_cpu_path_refuse_alike(dtype, options, message):
    q = torch.zeros(1, 4, 2, 16).to(dtype)
    with pytest.raises(ValueError, match=message):
        attngen.attention(q, q, q, **{"dropout": 0.1} | options)
    with pytest.raises(ValueError, match=message):
        attngen.explain(attngen.attention, q, q, q, sm=90, **{"dropout": 0.1} | options)
