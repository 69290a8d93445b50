"""Valid values at the edges of their formats."""

import math

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify


@pytest.mark.parametrize("softcap", [3e38, 1e20, 1e-38])
def test_any_softcap(device, backend, queries, softcap):
    verify(Call(Case(((queries, 700),), softcap=softcap, alibi="head", backend=backend), device))


def test_an_infinite_sink_takes_all_the_weight(device, backend, queries):
    q, k = (torch.randn(1, n, 2, 128, dtype=torch.bfloat16, device=device) for n in (queries, 700))
    sinks = torch.tensor([math.inf, 0], device=device)
    out, lse = attngen.attention(q, k, k, sinks=sinks, return_softmax="lse", backend=backend)
    assert not out[:, :, 0].any() and lse[:, :, 0].isposinf().all()
    assert out[:, :, 1].any() and lse[:, :, 1].isfinite().all()


@pytest.mark.parametrize("keys", [3, 700])
@pytest.mark.parametrize("mode", [None, "lse"])
def test_the_largest_fp16_values_stay_finite(device, backend, queries, keys, mode):
    q, k = (torch.randn(4, n, 8, 128, dtype=torch.float16, device=device) for n in (queries, keys))
    v = torch.full_like(k, 65504)
    v[..., ::2] *= -1
    v[0, 0, 0, :2] = math.inf
    result = attngen.attention(q, k, v, return_softmax=mode, backend=backend)
    out = result[0] if mode else result
    assert not out[0, :, 0, :2].isfinite().any()
    torch.testing.assert_close(out[1:], v[1:, :1].expand_as(out[1:]), rtol=2**-10, atol=0)


@pytest.mark.parametrize("place", [0, 2**19, 2**20 - 1])
@pytest.mark.parametrize("layout", ["dense", "paged"])
@pytest.mark.parametrize("queries", [1, 300, 17_000])  # the last fill the card, so keys are not split
def test_a_million_small_fp16_weights_count(cuda, backend, queries, layout, place):
    q = torch.zeros(1, queries, 1, 128, dtype=torch.float16, device=cuda)
    k, v = torch.randn(2, 1, 2**20, 1, 128, dtype=torch.float16, device=cuda)
    q[..., 0], k[..., 0] = 1, 0
    k[0, place, 0, 0] = 14
    v += 1
    right = torch.softmax(k[0, :, 0, 0].double(), 0) @ v[0, :, 0].double()
    options = {"scale": 1.0, "causal": False, "backend": backend}
    if layout == "dense":
        out = attngen.attention(q, k, v, **options)
    else:
        table = torch.arange(2**14, dtype=torch.int32, device=cuda)[None]
        caches = (x.view(-1, 64, 1, 128) for x in (k, v))
        out = attngen.paged_attention(q, *caches, table, table.new_tensor([2**20]), **options)
    assert (out[0, :, 0].double() - right).abs().max() < 0.004


@pytest.mark.parametrize(
    "options",
    [
        {"return_softmax": "stats"},
        {"dim": 64, "return_softmax": "lse", "alibi": "head"},
        {"dim": 256, "layout": "q_paged_kv"},
        {"mask": "blocks", "mask_block": (64, 5000)},
        {"skip_softmax": (100.0, 100.0)},
    ],
    ids=str,
)
def test_fp16_sums_carry_over_from_span_to_span(cuda, backend, options):
    lengths = ((200, 150_000), (130, 70_000), (100, 300))
    case = Case(
        lengths, dtype="fp16", heads=2, kv_heads=1, ragged_q=True, batch_invariant=True, backend=backend
    )
    verify(Call(case.but(**options), cuda))


def test_a_prompt_beside_draft_trees_is_causal(device, backend):
    lengths = ((4, 60), (20, 20), (32, 50))
    call = Call(Case(lengths, layout="q_paged_kv", ragged_q=True, alibi="head", backend=backend), device)
    causal, _ = verify(call)
    call.options["tree_mask"] = torch.zeros(56, 1, dtype=torch.int32, device=device)
    call.options["tree_mask"][:4, 0] = torch.tensor([0b1, 0b11, 0b101, 0b1101])
    out, _ = verify(call)
    torch.testing.assert_close(out[4:], causal[4:], rtol=2**-6, atol=1e-2)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_key_axis_of_one_is_broadcast(device, backend, queries, name):
    q, k = (torch.randn(2, n, 4, 128, dtype=torch.bfloat16, device=device) for n in (queries, 200))
    column = torch.randn(2, 4, queries, 1, device=device)

    def attend(values):
        option = attngen.Mask.from_bool(values > 0) if name == "mask" else values
        # A power of two scales exactly, so it does not matter where the kernel fuses that with the bias.
        return attngen.attention(
            q, k, k, scale=1 / 8, return_softmax="lse", backend=backend, **{name: option}
        )

    torch.testing.assert_close(attend(column), attend(column.expand(-1, -1, -1, 200).contiguous()))
