"""Runs under test_training_library.py, on the emulator and the library of sample.yaml."""

import pytest
import torch

import attngen
from attngen._families.attention.cases import comparison
from attngen._families.attention.cases.backward import biases, merging, sampling
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.backward.comparison import verify
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case

EVEN = Case(((200, 270),), heads=2, kv_heads=1, dim=64, backend="hopper")
RAGGED = EVEN.but(lengths=((130, 140), (9, 3), (0, 4)), dim=40, ragged_q=True, ragged_kv=True, padded=True)
SCORES = {"alibi": "sequence", "softcap": 3.0, "dropout": 0.3, "sinks": True, "return_softmax": "lse"}
PATTERNS = RAGGED.but(
    **SCORES, mask="bits", key_ranges="spans", bias="same", bias_axes="hq", distance_reach=3
)
CASES = {
    "tiles take turns at dQ": EVEN,
    "a group's heads in one tile": RAGGED.but(**SCORES, window=(20, 0), batch_invariant=True),
    "a wave that ascends": EVEN.but(lengths=((257, 257),), repeat=3, heads=5, dim=8),
    "chunks": EVEN.but(causal=False, chunk_size=100),
    "sinks for each token": RAGGED.but(token_sinks=True, return_softmax="lse"),
    "patterns": PATTERNS,
    "patterns, portable": PATTERNS.but(backend="portable", bias_axes="b"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_gradients(device, case):
    verify(BackwardCall(case, device, ["sinks", "alibi_slopes", "bias", "distance_bias"]))


@pytest.mark.parametrize("name", ["tiles take turns at dQ", "patterns", "patterns, portable"])
def test_coarse_rows(device, name):
    case = CASES[name].but(lengths=((70, 90),), sinks=False, bias_axes="hq")
    verify(BackwardCall(case, device, ["bias"], coarse=True))


def test_the_gradients_of_a_merge(device):
    merging.verify({"name": "merge_gradients_sm90_portable", "sm": 90}, device)


def test_verify_has_cases_for_every_kernel(device, manifest):
    makers = {"backward": sampling.calls_for, "bias_gradients": biases.calls_for}
    for kernel in manifest["kernels"]:
        if kernel["family"] in makers:
            assert sampling.reaches(next(makers[kernel["family"]](kernel, device)), kernel)


def test_dropout_keeps_the_weights_that_the_reference_does(device):
    comparison.verify(Call(RAGGED.but(dropout=0.3, return_softmax="lse"), device))


def test_a_bad_request_gets_nan_and_is_reported(device):
    call = BackwardCall(EVEN.but(lengths=((20, 30),), repeat=3), device)
    expected = {name: x.clone() for name, x in verify(call).items()}
    call.run(kv_lens=torch.tensor([30, 31, 30], dtype=torch.int32))
    with pytest.raises(attngen.BadValueError, match="kv_lens"):
        attngen.check()
    for name, gradient in expected.items():
        found = call.guarded[name].tensor
        assert found[1].isnan().all() and found[::2].equal(gradient[::2])


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


Q, LSE, BIAS = ones(2, 9, 2, 64), ones(2, 9, 2, dtype=torch.float32), ones(1, 2, 9, 9)
GRADIENTS = [Q.clone() for _ in range(3)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad_out": Q[:, :8]}, "grad_out must have shape"),
        ({"lse": LSE.bfloat16()}, "lse must be float32"),
        ({"k": ones(2, 9, 3, 64), "v": ones(2, 9, 3, 64)}, "heads that divides"),
        (dict.fromkeys(["q", "k"], ones(2, 9, 2, 264)), "up to 256 to have a gradient"),
        ({"bias": BIAS, "into": attngen.Gradients(*GRADIENTS, bias=ones(2, 2, 9, 9))}, "grad_bias must have"),
        ({"into": attngen.Gradients(*GRADIENTS, sinks=torch.ones(2))}, "grad_sinks needs sinks"),
    ],
)
def test_the_library_and_the_cpu_path_refuse_alike(device, monkeypatch, changes, message):
    call = {"grad_out": Q, "q": Q, "k": Q, "v": Q, "out": Q.clone(), "lse": LSE} | changes
    with pytest.raises(ValueError, match=message):
        attngen.explain(attngen.attention_backward, **call, sm=90)
    monkeypatch.setattr(torch.Tensor, "is_cuda", False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", True)
    with pytest.raises(ValueError, match=message):
        attngen.attention_backward(**call)
