"""What the convolution and the norm compute, against PyTorch's own operations."""

import pytest
import torch
from torch.nn.functional import conv1d, rms_norm, silu
from torch.testing import assert_close

from attngen.linear import causal_conv, gated_norm

each_width = pytest.mark.parametrize("width", [2, 3, 4])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def convolved(x, weight, bias=None):
    """Of one request from zeros, before the activation."""
    return conv1d(x.T, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight)).T[: len(x)]


@each_width
def test_ragged_requests_go_on_from_their_slots(width):
    x, weight, bias, state = normal(9, 5), normal(5, width), normal(5), normal(4, width + 1, 5)
    before, kept = state.clone(), width - 1
    out = causal_conv(
        x, weight, bias, cu_seqlens=torch.tensor([0, 1, 7]), state=state, slots=torch.tensor([3, 1])
    )
    for rows, slot in ((slice(0, 1), 3), (slice(1, 7), 1)):
        inputs = torch.cat([before[slot, :kept], x[rows]])
        assert_close(out[rows], silu(convolved(inputs, weight, bias))[kept:])
        before[slot, :kept] = inputs[-kept:]
    assert torch.equal(state, before) and not out[7:].any()


def test_padding_after_a_request_gets_zeros_and_stays_out_of_its_state():
    x, weight, state = normal(1, 6, 5), normal(5, 4), normal(1, 3, 5)
    x[:, 4:] = torch.nan
    options = {"seq_lens": torch.tensor([4]), "state": state, "has_initial_state": False}
    out = causal_conv(x, weight, activation=None, **options)
    assert_close(out[0, :4], convolved(x[0, :4], weight))
    assert not out[0, 4:].any() and torch.equal(state, x[:, 1:4])


def test_checkpoints_get_the_inputs_before_their_offsets():
    x, state = normal(1, 9, 5), normal(4, 3, 5)
    inputs, cached = torch.cat([state[0], x[0]]), state[0].clone()
    slots = {"read_slots": torch.tensor([0]), "slots": torch.tensor([1])}
    checkpoints = {"checkpoint_slots": torch.tensor([[2, 3]]), "checkpoint_offsets": torch.tensor([[2, 5]])}
    causal_conv(x, normal(5, 4), state=state, **slots, **checkpoints)
    assert torch.equal(state, torch.stack([cached, inputs[9:], inputs[2:5], inputs[5:8]]))


@each_width
def test_a_tree_s_token_sees_its_ancestors_alone(width):
    parents, paths = [-1, 0, 0, 1, 2, 4], [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 4, 5]]
    x, weight, initial, windows = (
        normal(1, 6, 5),
        normal(5, width),
        normal(1, width - 1, 5),
        normal(6, width - 1, 5),
    )
    drafts = {"draft_slots": torch.arange(6)[None], "parents": torch.tensor([parents])}
    out = causal_conv(x, weight, activation=None, initial_state=initial, state=windows, **drafts)
    for token, path in enumerate(paths):
        inputs = torch.cat([initial[0], x[0, path]])
        assert_close(out[0, token], convolved(inputs, weight)[-1])
        assert torch.equal(windows[token], inputs[1 - width :])


@each_width
def test_kept_drafts_are_the_draft_slots_overlapped(width):
    x, weight, initial = normal(1, 4, 5), normal(5, width), normal(1, width - 1, 5)
    apart, overlapped = normal(4, width - 1, 5), normal(1, width + 2, 5)
    causal_conv(x, weight, initial_state=initial, state=apart, draft_slots=torch.arange(4)[None])
    causal_conv(x, weight, initial_state=initial, state=overlapped, keeps_drafts=True)
    assert torch.equal(overlapped[0].unfold(0, width - 1, 1).mT, apart)


def test_the_norms_of_qwen_and_kimi_are_taken_over_each_head():
    x, gate, weight = normal(3, 2, 8), normal(3, 2, 8), normal(8)
    plain = rms_norm(x, (8,), weight, 0.25)
    assert_close(gated_norm(x, gate, weight, eps=0.25), plain * silu(gate))
    assert_close(gated_norm(x, gate, weight, eps=0.25, activation="sigmoid"), plain * gate.sigmoid())
    assert_close(gated_norm(x, eps=0.25), plain / weight)


def test_the_norm_of_mamba_2_gates_first_and_has_groups():
    x, gate, weight = normal(3, 12), normal(3, 12), normal(12)
    groups = [rms_norm(part, (4,), eps=0.25) for part in (x * silu(gate)).split(4, -1)]
    out = gated_norm(x, gate, weight, eps=0.25, gates_first=True, group_size=4)
    assert_close(out, torch.cat(groups, -1) * weight)
