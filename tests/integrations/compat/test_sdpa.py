"""The stand-in for scaled_dot_product_attention, against PyTorch's own in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import attngen
from attngen.compat import scaled_dot_product_attention, sdpa

BATCH = (2, 4, 9, 16), (2, 4, 13, 16), (2, 4, 13, 16)
# Shapes of q, k and v; a mask's shape and dtype; and options.
CASES = {
    "plain": (BATCH, None, {}),
    "causal, fewer queries": (BATCH, None, {"is_causal": True}),
    "causal, more queries": (((2, 4, 150, 16), *BATCH[1:]), None, {"is_causal": True}),
    "causal, one query": (((2, 4, 1, 16), *BATCH[1:]), None, {"is_causal": True}),
    "groups": ((BATCH[0], (2, 2, 13, 16), (2, 2, 13, 16)), None, {"enable_gqa": True}),
    "other groups for values": ((BATCH[0], (2, 2, 13, 16), (2, 1, 13, 16)), None, {"enable_gqa": True}),
    "broadcast keys": ((BATCH[0], (1, 1, 13, 16), (13, 16)), None, {}),
    "broadcast queries": (((9, 16), *BATCH[1:]), ((2, 1, 1, 13), torch.bool), {}),
    "two axes": (((9, 16), (13, 16), (13, 16)), ((9, 13), torch.bool), {}),
    "three axes": (tuple(shape[1:] for shape in BATCH), ((4, 9, 13), torch.float32), {}),
    "five axes": (tuple((3, *shape) for shape in BATCH), ((3, 1, 4, 1, 13), torch.bool), {}),
    "odd sizes": (((2, 4, 9, 20), (2, 4, 13, 20), (2, 4, 13, 19)), None, {}),
    "a mask of queries": (BATCH, ((9, 1), torch.bool), {}),
    "a bias": (BATCH, ((2, 4, 9, 13), torch.bfloat16), {"scale": 0.5}),
    "a negative scale": (BATCH, None, {"scale": -0.3}),
    "a scale of 0": (BATCH, None, {"scale": 0.0}),
    "no keys": ((BATCH[0], (2, 4, 0, 16), (2, 4, 0, 16)), None, {}),
    "no queries": (((2, 4, 0, 16), *BATCH[1:]), None, {}),
}


def exact(*tensors, **options):
    wide = (x if x is None or x.dtype == torch.bool else x.double() for x in tensors)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*wide, **options)


def arguments(name, device):
    torch.manual_seed(0)
    shapes, mask, options = CASES[name]
    tensors = [torch.randn(shape).bfloat16().to(device) for shape in shapes]
    if mask is not None:
        values = torch.randn(mask[0])
        mask = (values > -0.5 if mask[1] == torch.bool else values.to(mask[1])).to(device)
    return (*tensors, mask), options


def assert_within_rounding(found, expected):
    torch.testing.assert_close(found.double(), expected, atol=2**-7, rtol=2**-7)


def check(name, device):
    tensors, options = arguments(name, device)
    assert_within_rounding(scaled_dot_product_attention(*tensors, **options), exact(*tensors, **options))


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_path_gives_pytorchs_result(name):
    check(name, "cpu")


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_give_pytorchs_result(device, name):
    check(name, device)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("no ")])
def test_the_default_build_serves_the_call(library_dir, name):
    tensors, options = arguments(name, "cpu")
    assert attngen.explain(scaled_dot_product_attention, *tensors, **options, sm=90)


def test_views_that_the_kernels_cannot_read_are_copied(library_dir):
    q, k = torch.randn(2, 4, 9, 17).bfloat16()[..., 1:], torch.randn(2, 4, 16, 13).bfloat16().mT
    v = torch.randn(4 * 13 * 16 + 1).bfloat16()[1:].view(4, 13, 16)
    assert attngen.explain(scaled_dot_product_attention, q, k, v, sm=90)
    assert_within_rounding(scaled_dot_product_attention(q, k, v), exact(q, k, v))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_lowest_number_hides_keys_or_shares_a_row_evenly(device, dtype):
    (*tensors, _), _ = arguments("plain", device)
    mask = torch.zeros(9, 13, dtype=dtype, device=device)
    mask[:, 5:], mask[3] = torch.finfo(dtype).min, torch.finfo(dtype).min
    assert_within_rounding(scaled_dot_product_attention(*tensors, mask), exact(*tensors, mask))


def test_a_mask_may_come_with_is_causal():
    (*tensors, mask), _ = arguments("broadcast queries", "cpu")
    found = scaled_dot_product_attention(*tensors, mask, is_causal=True)
    assert_within_rounding(found, exact(*tensors, mask & torch.ones(9, 13).tril().bool()))


def test_it_follows_autocast_and_compiles_whole():
    tensors = [torch.randn(shape) for shape in BATCH]
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        found = compiled(*tensors, is_causal=True)
    assert torch.equal(found, scaled_dot_product_attention(*(x.bfloat16() for x in tensors), is_causal=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 1.0}, ValueError, "dropout"),
        ({"key": torch.ones(2, 2, 13, 16), "value": torch.ones(2, 2, 13, 16)}, ValueError, "enable_gqa"),
        ({"key": torch.ones(3, 4, 13, 16)}, ValueError, "must broadcast"),
        ({"key": torch.ones(2, 4, 13, 15)}, ValueError, "query's 16 channels"),
        ({"attn_mask": torch.ones(9, 14)}, ValueError, r"attn_mask must broadcast to \[2, 4, 9, 13\]"),
        ({"attn_mask": torch.ones(9, 13).int()}, ValueError, "bool or floating point"),
    ],
)
def test_a_wrong_call_is_refused_by_name(changes, error, message):
    call = dict(zip(("query", "key", "value"), map(torch.ones, BATCH), strict=True))
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**call | changes)


def test_routing_takes_what_attngen_serves_and_leaves_the_rest_to_pytorch():
    layer, x = torch.nn.MultiheadAttention(32, 2).bfloat16(), torch.randn(7, 2, 32).bfloat16()
    theirs, expected = F.scaled_dot_product_attention, layer(x, x, x, need_weights=False)[0]
    with sdpa.routed(), mock.patch.object(attngen, "attention", wraps=attngen.attention) as attention:
        F.scaled_dot_product_attention(x.float(), x.float(), x.float())
        F.scaled_dot_product_attention(x, x, x, dropout_p=1.0)
        assert not attention.called
        with torch.no_grad():
            found = layer(x, x, x, need_weights=False)[0]
        layer(x, x, x, need_weights=False)[0].sum().backward()
        assert attention.call_count == 2
    assert_within_rounding(found, expected.double())
    assert F.scaled_dot_product_attention is theirs
