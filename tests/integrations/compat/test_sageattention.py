"""The stand-ins for SageAttention, against float64. Their values are FP8, with three bits of mantissa."""

import pytest
import torch

import attngen
from attngen.compat.sageattention import sageattn, sageattn_varlen


def heads(*shape, dim, device):
    """Keys share a large mean, which smoothing is for."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(*shape, count, dim) for count in (4, 2, 2))
    return [x.half().to(device) for x in (q, k + 4 * torch.randn(dim), v)]


def exact(q, k, v, causal, scale=None):
    return attngen.reference.attention(
        q.double(), k.double(), v.double(), causal=causal, scale=scale, return_softmax="lse"
    )


def assert_within_eight_bits(found, expected):
    assert found.shape == expected.shape and (found - expected).norm() < 2**-4 * expected.norm()


def check_batched(device, layout, dim, causal):
    q, k, v = heads(2, 90, dim=dim, device=device)
    given = [x.transpose(1, 2).contiguous() if layout == "HND" else x.clone() for x in (q, k, v)]
    out, lse = sageattn(*given, layout, causal, return_lse=True, pv_accum_dtype="fp32", attn_mask=None)
    expected, expected_lse = exact(q, k, v, causal)
    assert out.dtype == q.dtype and torch.equal(given[1].transpose(1, 2) if layout == "HND" else given[1], k)
    assert_within_eight_bits(out.transpose(1, 2) if layout == "HND" else out, expected)
    torch.testing.assert_close(lse.double(), expected_lse.transpose(1, 2), atol=0.1, rtol=0)


def check_ragged(device):
    (q, k, v), offsets = heads(100, dim=64, device=device), torch.tensor([0, 30, 30, 100], device=device)
    found = sageattn_varlen(q, k, v, offsets, offsets.int(), 70, 70, is_causal=True, sm_scale=0.2)
    parts = [
        exact(q[None, a:b], k[None, a:b], v[None, a:b], True, 0.2)[0][0] for a, b in ((0, 30), (30, 100))
    ]
    assert_within_eight_bits(found, torch.cat(parts))


CALLS = [("HND", 64, False), ("NHD", 128, True), ("HND", 72, True), ("NHD", 40, False)]


def test_on_the_cpu_path():
    for call in CALLS:
        check_batched("cpu", *call)
    check_ragged("cpu")


def test_on_the_kernels(device):
    for call in CALLS:
        check_batched(device, *call)
    check_ragged(device)


@pytest.mark.parametrize(("layout", "dim", "causal"), CALLS)
def test_the_default_build_serves_the_call(library_dir, layout, dim, causal):
    q = torch.ones(1, 8, 8, dim).bfloat16()
    assert len(attngen.explain(sageattn, q, q, q, layout, causal, return_lse=True, sm=90)) == 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"attn_mask": torch.ones(8, 8).bool()}, NotImplementedError, "attn_mask"),
        ({"scale": 0.5}, NotImplementedError, "scale"),
        ({"tensor_layout": "BHND"}, ValueError, "tensor_layout"),
        ({"q": torch.ones(1, 2, 3, 64), "is_causal": True}, ValueError, "as many queries as keys"),
        ({"v": torch.ones(1, 2, 8, 256)}, ValueError, "up to 128"),
    ],
)
def test_what_it_would_pass_over_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        sageattn(**dict.fromkeys("qkv", torch.ones(1, 2, 8, 64).half()) | changes)
