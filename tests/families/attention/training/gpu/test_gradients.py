"""The kernels of the backward pass. ../../gpu/test_kernels.py verifies each of them."""

import random

import pytest
import torch
from tests.families.attention.training import large_scores
from tests.families.attention.training.gpu.inputs import leaves

import attngen
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.backward.comparison import verify
from attngen._families.attention.cases.case import Case

BIASES = ["sinks", "alibi_slopes", "bias", "distance_bias"]


def plain_attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2).transpose(1, 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.mT * q.shape[-1] ** -0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_autograd_is_within_twice_the_error_of_plain_pytorch(device, backend, dim, dtype):
    inputs = leaves(device, 2, 1531, 6, 2, dim, dtype)
    upstream = torch.randn_like(inputs[0])
    wide = [x.detach().double().requires_grad_() for x in inputs]
    exact = torch.autograd.grad(plain_attention(*wide), wide, upstream.double())
    plain = torch.autograd.grad(plain_attention(*inputs), inputs, upstream)
    found = torch.autograd.grad(attngen.attention(*inputs, causal=True, backend=backend), inputs, upstream)
    for ours, theirs, expected in zip(found, plain, exact, strict=True):
        assert (ours - expected).abs().max() <= 2 * (theirs - expected).abs().max()
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_awkward_lengths_with_every_option(device, backend, dim):
    lengths = (130, 259), (0, 5), (257, 129), (1, 1), (7, 0)
    case = Case(lengths, heads=6, dim=dim - 8, ragged_q=True, ragged_kv=True, padded=True, backend=backend)
    case = case.but(sinks=True, return_softmax="lse", softcap=5.0, alibi="head", dropout=0.2, strided=True)
    verify(BackwardCall(case, device, BIASES))
    patterns = case.but(mask="bits", key_ranges="spans", bias="fp32", bias_axes="hq", distance_reach=9)
    verify(BackwardCall(patterns, device, BIASES))


@pytest.mark.parametrize("value", large_scores.HIDING)
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "dim"),
    [
        (torch.bfloat16, torch.bfloat16, 128),
        (torch.bfloat16, torch.float32, 256),
        (torch.float16, torch.float32, 64),
    ],
    ids=str,
)
def test_rows_that_a_finite_bias_hides(device, backend, value, dtype, bias_dtype, dim):
    large_scores.check_left_padding(device, value, dtype, bias_dtype, dim, 333, backend=backend)


@pytest.mark.parametrize("score", [2.0**16, 2.0**34])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_scores_far_above_the_usual(device, backend, dim, score):
    large_scores.check_tied_keys(device, score, dim, 333, backend=backend)


def test_sinks_for_each_token_through_autograd(device, backend):
    inputs = [*leaves(device, 2, 200, 4, 2, 128), torch.randn(2, 200, 4, device=device, requires_grad=True)]
    lengths = dict.fromkeys(["q_lens", "kv_lens"], torch.tensor([200, 77], dtype=torch.int32, device=device))
    wide, upstream = [x.detach().double().requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    out = attngen.attention(*inputs[:3], sinks=inputs[3], causal=True, backend=backend, **lengths)
    exact = attngen.reference.attention(*wide[:3], sinks=wide[3], causal=True, **lengths)
    pairs = zip(
        torch.autograd.grad(out, inputs, upstream),
        torch.autograd.grad(exact, wide, upstream.double()),
        strict=True,
    )
    assert all((x - y).norm() < 0.01 * y.norm() and not x[1, 77:].any() for x, y in pairs)


LOADS = {
    "short, where tiles wait most": Case(((1024, 1024),), 8, heads=32, kv_heads=8),
    "causal": Case(((2048, 2048),), 3, heads=16, kv_heads=4),
    "full, size 64": Case(((1000, 4100),), 2, heads=8, kv_heads=8, dim=64, causal=False),
    "one KV head": Case(((3000, 3000),), heads=8, kv_heads=1, window=(700, 0), sinks=True),
    "ragged": Case(((900, 900), (130, 130), (2500, 2500)), 3, ragged_q=True, ragged_kv=True, dropout=0.1),
    "biases": Case(((700, 700),), 4, dim=64, alibi="head", bias="fp32", bias_axes="hq", distance_reach=128),
}


@pytest.mark.parametrize("case", LOADS.values(), ids=LOADS)
def test_reruns_under_load_give_the_same_bits(cuda, backend, case):
    call = BackwardCall(case.but(backend=backend), cuda, BIASES)
    expected = {name: x.clone() for name, x in verify(call).items()}
    other, noise = torch.cuda.Stream(), torch.randn(2048, 2048, device=cuda)
    for turn in range(12):
        with torch.cuda.stream(other):  # which takes multiprocessors away, and gives them back at any time
            for _ in range(turn % 4):
                noise @ noise
        call.run()
        assert all(call.guarded[name].tensor.equal(x) for name, x in expected.items())


def test_batch_invariant_gradients_do_not_depend_on_the_batch(device, backend):
    inputs = leaves(device, 40, 700, 8, 2, 128)
    found = []
    for batch in (1, 40):
        out = attngen.attention(
            *(x[:batch] for x in inputs), causal=True, batch_invariant=True, backend=backend
        )
        found.append([x[0] for x in torch.autograd.grad(out, inputs, out)])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_starts", "kv_lens"])
@pytest.mark.parametrize("bias", [None, "same"])
def test_kernels_stay_within_their_tensors_whatever_the_lengths_hold(cuda, backend, name, bias):
    case = Case(((150, 300), (70, 9), (200, 200)), 2, dim=64, ragged_q=True, ragged_kv=True, padded=True)
    call, shuffler = (
        BackwardCall(case.but(backend=backend, bias=bias, sinks=True), cuda, BIASES),
        random.Random(name),
    )
    reports = 0
    for _ in range(12):
        values = call.options[name].clone()
        for _ in range(shuffler.choice((1, 2, 6))):
            values[shuffler.randrange(len(values))] = shuffler.choice((-(2**31), -1, 0, 5, 400, 2**31 - 1))
        call.run_guarded(**{name: values})
        try:
            attngen.check()
        except attngen.BadValueError:
            reports += 1
        assert all(x.guards_hold() for x in call.guarded.values())
    assert reports
    verify(call)


def test_a_bad_request_gets_nan_and_leaves_the_others_alone(cuda, backend):
    call = BackwardCall(Case(((200, 300),), 3, backend=backend), cuda)
    expected = {name: x.clone() for name, x in verify(call).items()}
    call.run(kv_lens=torch.tensor([300, 301, 300], dtype=torch.int32, device=cuda))
    with pytest.raises(attngen.BadValueError, match="kv_lens"):
        attngen.check()
    for name, gradient in expected.items():
        found = call.guarded[name].tensor
        assert found[1].isnan().all() and found[::2].equal(gradient[::2])


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_calls_have_gradients_of_zero(device, backend, shape):
    batch, queries, keys = shape
    q, (_, k, v) = leaves(device, batch, queries, 4, 2, 64)[0], leaves(device, batch, keys, 4, 2, 64)
    sinks = torch.ones(4, device=device, requires_grad=True)
    out = attngen.attention(q, k, v, sinks=sinks, backend=backend)
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k, v, sinks)))
