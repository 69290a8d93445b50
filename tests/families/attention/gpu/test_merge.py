import math

import pytest
import torch

import attngen

SOFTMAXES = {
    "lse": (1.7, -math.inf),
    "FlashAttention-2's lse": (1.7, math.inf),
    "stats": ([1.7, 3.3], [-math.inf, 0]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("filler", [0, math.nan, math.inf])
@pytest.mark.parametrize("kind", SOFTMAXES)
def test_an_empty_side_changes_nothing(device, kind, filler, dtype):
    real_softmax, empty_softmax = (torch.tensor([[x] * 8] * 5, device=device) for x in SOFTMAXES[kind])
    real = torch.randn(5, 8, 128, dtype=dtype, device=device)
    empty = torch.full_like(real, filler)
    for order in (1, -1):
        out, softmax = attngen.merge([real, empty][::order], [real_softmax, empty_softmax][::order])
        assert torch.equal(out, real)
        assert torch.equal(softmax, real_softmax)
    out, softmax = attngen.merge([empty, empty], [empty_softmax, empty_softmax])
    assert (out == 0).all()
    assert torch.equal(softmax, -empty_softmax.abs())


def test_the_logarithm_is_natural(device):
    outs = torch.tensor([0.0, 1024.0], device=device).view(2, 1, 1, 1).repeat(1, 1, 1, 8)
    out, lse = attngen.merge(outs, torch.tensor([1000.0, 24.0], device=device).log().view(2, 1, 1))
    assert lse.item() == pytest.approx(6.9315, abs=1e-4)
    assert out.flatten().tolist() == pytest.approx([24] * 8, rel=1e-5)


def test_no_rows(device):
    out, lse = attngen.merge(torch.zeros(2, 0, 8, 64, device=device), torch.zeros(2, 0, 8, device=device))
    assert (out.shape, lse.shape) == ((0, 8, 64), (0, 8))


@pytest.mark.parametrize("mode", ["lse", "stats"])
def test_two_chunks_of_keys_merge_into_a_single_pass(device, mode):
    q = torch.randn(2, 40, 8, 128, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, 2, 1024, 2, 128, dtype=torch.bfloat16, device=device)
    sinks = torch.randn(8, device=device) + 5
    parts = [
        attngen.attention(q, k[:, :1000], v[:, :1000], return_softmax=mode),
        attngen.attention(q, k[:, 1000:], v[:, 1000:], return_softmax=mode, sinks=sinks),
    ]
    out, softmax = attngen.merge(*zip(*parts, strict=True))
    exact, exact_softmax = attngen.reference.attention(
        q.double(), k.double(), v.double(), return_softmax=mode, sinks=sinks
    )
    # Each part's weights and output, and then the result, are rounded to bfloat16.
    bound = 3 * torch.finfo(torch.bfloat16).eps / 2 * exact.abs().max().item()
    torch.testing.assert_close(out.double(), exact, atol=bound, rtol=0)
    torch.testing.assert_close(softmax.double(), exact_softmax, atol=0, rtol=1e-3)


def merged_row(device, *softmaxes, in_place=False):
    """Part i's output is all i + 1."""
    outs = [torch.full((1, 1, 8), i + 1.0, device=device) for i in range(len(softmaxes))]
    parts = [torch.tensor([[softmax]], dtype=torch.float32, device=device) for softmax in softmaxes]
    targets = {"out": outs[0], "softmax_out": parts[0]} if in_place else {}
    out, softmax = attngen.merge(outs, parts, **targets)
    return out.flatten().tolist(), softmax.flatten().tolist()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("spoilt", "others"),
    [
        (math.nan, (1.0, -math.inf, math.inf)),
        *(
            (stats, ([1, 2], [-math.inf, 0], [math.inf, 1]))
            for stats in ([math.nan, 1], [math.nan, 0], [-math.inf, math.nan], [1, math.inf], [1, -1])
        ),
    ],
    ids=str,
)
def test_a_spoilt_part_is_never_taken_for_an_empty_one(device, spoilt, others, in_place):
    for other in others:
        for parts in ((spoilt, other), (other, spoilt), (spoilt, other, other)):
            out, softmax = merged_row(device, *parts, in_place=in_place)
            assert all(map(math.isnan, out + softmax)), parts


def test_huge_softmaxes(device):
    huge = 2.0**127
    assert merged_row(device, huge, -huge, huge) == ([2] * 8, [huge])
    assert merged_row(device, -huge, -huge) == ([1.5] * 8, [-huge])
    assert merged_row(device, [huge, 5], [math.inf, 1], [0, 9]) == ([2] * 8, [math.inf, 1])
    out, stats = merged_row(device, [0, huge], [0, huge])
    assert all(map(math.isnan, out + stats))


def test_the_largest_float16_stays_finite(device):
    outs = torch.full((7, 100, 2, 8), 65504, dtype=torch.float16, device=device)
    assert torch.equal(attngen.merge(outs, torch.randn(7, 100, 2, device=device))[0], outs[0])


def test_outputs_that_overlap_a_part_without_being_one_are_refused(device):
    outs, lses = torch.zeros(3, 4, 4, 8, device=device), torch.zeros(3, 4, 4, device=device)
    wrong = [
        {"out": outs.flatten(0, 1)[1:5]},
        {"out": outs[1].transpose(0, 1)},
        {"softmax_out": lses.flatten(0, 1)[1:5]},
        {"softmax_out": outs[0, ..., 0]},
        {"out": outs[2], "softmax_out": outs[2, ..., 0]},
    ]
    for parts in ((outs[:2], lses[:2]), ([*outs[:2]], [*lses[:2]])):
        attngen.merge(*parts, out=outs[1], softmax_out=lses[0])
        for targets in wrong:
            with pytest.raises(ValueError, match="out is written"):
                attngen.merge(*parts, **targets)
