"""Many short sequences, which share tiles."""

import math

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PACKED, Case
from attngen._families.attention.cases.comparison import verify

SHORT = ((16, 16), (33, 33), (1, 1), (0, 0), (31, 5), (7, 0), (48, 48), (9, 70))
TEXTS = Case(SHORT, repeat=5, heads=8, kv_heads=8, dim=64, ragged_q=True, ragged_kv=True, causal=False)
MIXED = TEXTS.but(lengths=(*SHORT, (97, 97), (200, 130)))

CASES = {
    "all short": TEXTS,
    "beside long ones": MIXED.but(return_softmax="lse"),
    "with no bound on the length": MIXED.but(bounded=False, dtype="fp16"),
    "causal, with sinks": MIXED.but(causal=True, sinks=True, return_softmax="stats"),
    "under a window": MIXED.but(window=(9, 3), dim=32),
    "a group that divides no band": MIXED.but(heads=24, lengths=SHORT + ((3, 3),) * 4, causal=True),
    "size 128": MIXED.but(dim=128, strided=True),
    "size 72": TEXTS.but(dim=72),
    "padded": TEXTS.but(ragged_q=False, ragged_kv=False, padded=True),
    "packed": TEXTS.but(layout=PACKED, ragged_kv=False, lengths=tuple((n, n) for n, _ in SHORT)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right_and_repeats(cuda, name):
    call = Call(CASES[name], cuda)
    first = verify(call)[0].clone()
    assert torch.equal(verify(call)[0].view(torch.uint8), first.view(torch.uint8))


def texts(cuda, lengths, heads=8):
    offsets = torch.tensor([0, *lengths], device=cuda).cumsum(0).int()
    q, k, v = torch.randn(3, sum(lengths), heads, 64, device=cuda, dtype=torch.bfloat16)
    return q, k, v, {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets.clone(), "max_seqlen_q": max(lengths)}


def test_a_nan_stays_in_its_own_sequence(cuda):
    q, k, v, ragged = texts(cuda, [40] + [9] * 39)
    clean = attngen.attention(q, k, v, **ragged)
    k[49:58], v[49:58] = math.nan, math.nan
    clean[49:58] = math.nan
    torch.testing.assert_close(attngen.attention(q, k, v, **ragged), clean, rtol=0, atol=0, equal_nan=True)


def test_a_bound_that_is_too_small_gives_the_right_result(cuda):
    q, k, v, ragged = texts(cuda, [300] + [9] * 39)
    right = attngen.attention(q, k, v, **ragged)
    torch.testing.assert_close(
        attngen.attention(q, k, v, **ragged | {"max_seqlen_q": 40}), right, rtol=0, atol=1e-2
    )


@pytest.mark.parametrize("longest", [40, 300])
def test_a_bad_length_spoils_its_own_sequence_and_is_reported(cuda, longest):
    lengths = [longest] + [9] * 39
    q, k, v, ragged = texts(cuda, lengths)
    kv_lens = torch.tensor(lengths, dtype=torch.int32, device=cuda)
    clean = attngen.attention(q, k, v, kv_lens=kv_lens, **ragged)
    kv_lens[1], clean[longest : longest + 9] = 10, math.nan
    out = attngen.attention(q, k, v, kv_lens=kv_lens, **ragged)
    with pytest.raises(attngen.BadValueError, match="kv_lens"):
        attngen.check()
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)
