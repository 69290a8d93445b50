"""The reference's unpaged attention, against values worked out on paper and against PyTorch's own."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from attngen import reference
from attngen._families.attention.reference import evaluate


def randn(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=torch.float64).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def column(values):
    """One sequence and one head whose token j has values[j] in each of 8 channels."""
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1).expand(-1, -1, -1, 8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_window_counts_the_current_token():
    zeros, v = column([0] * 16), column(range(16))
    assert reference.attention(zeros, zeros, v, causal=True, window=(3, 0))[0, 10, 0, 0] == 8.5
    assert torch.equal(reference.attention(zeros, zeros, v, causal=True, window=(0, 0)), v)


def test_causal_caps_the_right_side_of_a_window():
    zeros, v = column([0] * 16), column(range(16))
    assert reference.attention(zeros, zeros, v, window=(1, 2))[0, 10, 0, 0] == 10.5
    assert reference.attention(zeros, zeros, v, window=(1, 2), causal=True)[0, 10, 0, 0] == 9.5
    assert reference.attention(zeros, zeros, v, window=(2**70, 2**70))[0, 10, 0, 0] == 7.5


def test_softcap_comes_before_alibi():
    q, k, v = column([0]), column([0] * 4), column([0, 0, 0, 1])
    out = reference.attention(q, k, v, softcap=1.0, alibi_slopes=torch.ones(1))
    assert out[0, 0, 0, 0] == pytest.approx(0.644, abs=5e-4)


def test_lse_is_a_natural_logarithm():
    keys = column([1] * 1024)
    _, lse = reference.attention(column([0]), keys, keys, return_softmax="lse")
    assert lse.dtype == torch.float32
    assert lse.item() == pytest.approx(6.9315, abs=5e-5)


def test_a_sink_joins_the_denominator_and_the_stats():
    keys = column([1] * 3)
    out, stats = reference.attention(column([0]), keys, keys, sinks=torch.zeros(1), return_softmax="stats")
    assert out.unique().tolist() == [0.75]
    assert stats.flatten().tolist() == [0, 4]


@pytest.mark.parametrize("queries", [5, 300])
def test_rows_that_see_no_key(queries):
    q, k, v = randn(1, queries, 2, 8), randn(1, 2, 1, 8), randn(1, 2, 1, 8)
    out, lse = reference.attention(q, k, v, causal=True, return_softmax="lse")
    assert not out[0, :-2].any()
    assert (lse[0, :-2] == -math.inf).all()
    assert torch.equal(out[0, -2], v[0, 0].expand(2, -1))

    sinks = torch.tensor([1.5, -math.inf])
    _, stats = reference.attention(q, k, v, causal=True, sinks=sinks, return_softmax="stats")
    assert stats[0, 0].tolist() == [[1.5, 1], [-math.inf, 0]]


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(batch, queries, keys):
    q, k = randn(batch, queries, 2, 8), randn(batch, keys, 1, 8)
    out, lse = reference.attention(q, k, k, return_softmax="lse")
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, q.new_full(q.shape[:-1], -math.inf))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_matches_pytorch(dtype, causal):
    q, k, v = (
        randn(2, 37, 6, 24, dtype=dtype),
        randn(2, 37, 2, 24, dtype=dtype),
        randn(2, 37, 2, 16, dtype=dtype),
    )
    by_head = [x.double().transpose(1, 2) for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True).transpose(1, 2)
    assert_close(reference.attention(q, k, v, causal=causal), expected.to(dtype))


def one_row(q, k, v, position, *, causal, window, softcap, slope, sink):
    """The definition, a key at a time: the output, the maximum and the sum."""
    left, right = (math.inf if side is None else side for side in window)
    logits, values = [sink], [v.new_zeros(v.shape[-1])]
    for j in range(len(k)):
        if position - left <= j <= position + (0 if causal else right):
            score = 0.4 * float(q @ k[j])
            logits.append(
                (softcap * math.tanh(score / softcap) if softcap else score) - slope * abs(position - j)
            )
            values.append(v[j])
    top = max(logits)
    if top == -math.inf:
        return values[0], top, 0
    terms = [math.exp(logit - top) for logit in logits]
    return sum(term * value for term, value in zip(terms, values, strict=True)) / sum(terms), top, sum(terms)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    lengths=st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 6), st.integers(0, 2)), min_size=1, max_size=4
    ),
    causal=st.booleans(),
    window=st.tuples(st.none() | st.integers(0, 4), st.none() | st.integers(0, 4)),
    softcap=st.sampled_from([None, 1.5]),
)
def test_padded_batches_follow_the_definition(lengths, causal, window, softcap):
    torch.manual_seed(0)
    batch, options = len(lengths), {"causal": causal, "window": window, "softcap": softcap}
    q, k, v = randn(batch, 5, 4, 8), randn(batch, 8, 2, 8), randn(batch, 8, 2, 3)
    slopes, sinks = torch.rand(batch, 4), torch.tensor([0.5, -math.inf, 3, -math.inf])
    for b, (q_len, kv_len, start) in enumerate(lengths):
        first = 0 if window[0] is None else max(0, kv_len - q_len - window[0])
        q[b, q_len:] = math.nan
        for x in (k, v):
            x[b, : start + first] = x[b, start + kv_len :] = math.nan
    q_lens, kv_lens, kv_starts = (ints(values) for values in zip(*lengths, strict=True))
    padding = {"q_lens": q_lens, "kv_lens": kv_lens, "kv_starts": kv_starts}
    out, stats = reference.attention(
        q, k, v, scale=0.4, alibi_slopes=slopes, sinks=sinks, return_softmax="stats", **options, **padding
    )
    for b, i, h in torch.ones(batch, 5, 4).nonzero().tolist():
        q_len, kv_len, start = lengths[b]
        keys = slice(start, start + (kv_len if i < q_len else 0))
        by_head = {"slope": slopes[b, h].item(), "sink": sinks[h].item()}
        row, *expected = one_row(
            q[b, i, h], k[b, keys, h // 2], v[b, keys, h // 2], kv_len - q_len + i, **options, **by_head
        )
        assert_close(out[b, i, h], row)
        assert stats[b, i, h].tolist() == pytest.approx(expected)


def test_ragged_sequences_equal_separate_calls_and_other_rows_stay():
    q, k, v = randn(12, 4, 8), randn(44, 2, 8), randn(44, 2, 8)
    q_offsets, k_offsets = [2, 3, 3, 3, 8, 10], [1, 10, 14, 14, 34, 41]
    offsets = {"cu_seqlens_q": ints(q_offsets), "cu_seqlens_k": ints(k_offsets)}
    out = torch.full_like(q, 7)
    assert reference.attention(q, k, v, causal=True, out=out, **offsets) is out
    for b in range(5):
        rows, keys = slice(*q_offsets[b : b + 2]), slice(*k_offsets[b : b + 2])
        assert_close(
            out[rows], reference.attention(q[None, rows], k[None, keys], v[None, keys], causal=True)[0]
        )
    assert (out[[0, 1, 10, 11]] == 7).all()


def test_batched_queries_over_ragged_keys_with_starts():
    q, k = randn(2, 3, 2, 8), randn(11, 1, 8)
    out = reference.attention(q, k, k, cu_seqlens_k=ints([0, 4, 11]), kv_starts=ints([1, 2]))
    assert_close(out[:1], reference.attention(q[:1], k[None, 1:4], k[None, 1:4]))
    assert_close(out[1:], reference.attention(q[1:], k[None, 6:], k[None, 6:]))


def test_packed_layouts_equal_separate_tensors():
    qkv = randn(2, 9, 3, 2, 8)
    expected = reference.attention(*qkv.unbind(2), causal=True)
    assert_close(reference.attention_qkv(qkv, causal=True), expected)
    assert_close(reference.attention_kv(qkv[:, :, 0], qkv[:, :, 1:], causal=True), expected)
    ragged = reference.attention_qkv(qkv.flatten(0, 1), cu_seqlens=ints([0, 9, 18]), causal=True)
    assert_close(ragged, expected.flatten(0, 1))
    fused = qkv.flatten(2, 3)
    assert_close(reference.attention_qkv(fused, kv_heads=1), reference.attention(*fused.split([4, 1, 1], 2)))


def test_long_inputs_are_evaluated_in_bounded_pieces(monkeypatch):
    q, k = randn(3, 40, 4, 8), randn(3, 50, 2, 8)
    expected = reference.attention(q, k, k, causal=True)
    sizes, weigh = [], evaluate.softmax
    monkeypatch.setattr(evaluate, "_MOST_SCORES", 1000)
    monkeypatch.setattr(
        evaluate, "softmax", lambda scores, *rest: sizes.append(scores.numel()) or weigh(scores, *rest)
    )
    assert_close(reference.attention(q, k, k, causal=True), expected)
    assert max(sizes) <= 1000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.zeros(4, 2, 8)),
        ("q", [1.0]),
        ("k", torch.zeros(2, 6, 3, 8)),
        ("k", torch.zeros(3, 6, 2, 8)),
        ("k", torch.zeros(2, 6, 2, 16)),
        ("k", torch.zeros(2, 6, 2, 8, dtype=torch.int8)),
        ("k", torch.zeros(2, 6, 2, 8, device="meta")),
        ("v", torch.zeros(2, 5, 2, 8)),
        ("scale", 0.0),
        ("scale", math.nan),
        ("softcap", -1.0),
        ("window", (-1, 0)),
        ("window", 4),
        ("alibi_slopes", torch.zeros(3)),
        ("sinks", torch.zeros(4, dtype=torch.float16)),
        ("cu_seqlens_k", ints([0, 1])),
        ("q_lens", ints([1, 6])),
        ("kv_lens", ints([7, 1])),
        ("kv_lens", torch.tensor([1, 1])),
        ("kv_starts", ints([-1, 0])),
        ("return_softmax", True),
        ("out", torch.zeros(2, 5, 4, 16)),
        ("out", torch.zeros(2, 5, 4, 8, dtype=torch.float16)),
    ],
)
def test_bad_input_is_refused_by_name(name, value):
    arguments = {"q": torch.zeros(2, 5, 4, 8), "k": torch.zeros(2, 6, 2, 8), name: value}
    arguments.setdefault("v", arguments["k"])
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        reference.attention(**arguments)


@pytest.mark.parametrize("offsets", [[0, 3, 7, 7], [-1, 3, 6, 6], [0, 5, 2, 6]])
def test_bad_offsets_are_refused(offsets):
    q, k = randn(6, 2, 8), randn(3, 4, 2, 8)
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        reference.attention(q, k, k, cu_seqlens_q=ints(offsets))


def test_padding_and_a_low_hint_are_no_faults():
    q, k = randn(6, 2, 8), randn(3, 4, 2, 8)
    plain = reference.attention(q, k, k, cu_seqlens_q=ints([0, 4, 5, 5]), kv_lens=ints([4, 0, 0]))
    junk = {"kv_lens": ints([4, -3, 99]), "kv_starts": ints([0, 99, -1]), "max_seqlen_q": 1}
    assert torch.equal(reference.attention(q, k, k, cu_seqlens_q=ints([0, 4, 5, -1]), **junk), plain)
