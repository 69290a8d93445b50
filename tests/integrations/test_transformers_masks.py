"""The attention function on its own, against a dense mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

from attngen.integrations import _layer, _layouts, _masks

LAYER = torch.nn.Module().eval()


def tensors(batch, queries, keys, dim=8):
    torch.manual_seed(0)
    return [torch.randn(batch, 2, tokens, dim, dtype=torch.float64) for tokens in (queries, keys, keys)]


def assert_follows(mask, visible, dim=8, **options):
    q, k, v = tensors(len(visible), *visible.shape[2:], dim)
    weights = (q @ k.mT / dim**0.5).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num(0)
    found, _ = _layer.attend(LAYER, q, k, v, mask, **options)
    torch.testing.assert_close(found, (weights @ v).transpose(1, 2))


@st.composite
def mask_arguments(draw):
    def table(values, width):
        return torch.tensor(draw(st.lists(values, min_size=2 * width, max_size=2 * width))).view(2, width)

    queries, past, dropped, spare, size = (draw(st.integers(least, 6)) for least in (1, 0, 0, 0, 1))
    total = dropped + past + queries
    groups = table(st.booleans(), total + spare).cumsum(1)
    causal, any_of, all_of = (
        masking_utils.causal_mask_function,
        masking_utils.or_masks,
        masking_utils.and_masks,
    )
    kinds = [
        {"mask_function": causal},
        {"mask_function": masking_utils.bidirectional_mask_function},
        {"mask_function": masking_utils.sliding_window_causal_mask_function(size), "local_size": size},
        {"mask_function": masking_utils.chunked_causal_mask_function(size, groups[:, 0]), "local_size": size},
        {"mask_function": all_of(causal, masking_utils.packed_sequence_mask_function(groups))},
        {"mask_function": any_of(causal, masking_utils.packed_sequence_mask_function(groups))},
        {
            "mask_function": masking_utils.sliding_window_bidirectional_mask_function(size),
            "local_size": size,
            "allow_is_bidirectional_skip": False,
        },
    ]
    return draw(st.sampled_from(kinds)) | {
        "batch_size": 2,
        "q_length": queries,
        "kv_length": past + queries + spare,
        "q_offset": draw(st.sampled_from([int, torch.tensor]))(dropped + past),
        "kv_offset": dropped,
        "attention_mask": table(st.booleans(), total) if draw(st.booleans()) else None,
    }


@settings(max_examples=400)
@given(mask_arguments())
def test_every_mask_of_transformers_is_followed_exactly(arguments):
    assert_follows(_masks.make(**arguments), masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False))


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=9), st.booleans())
def test_any_range_for_each_query_is_followed_exactly(ranges, additive):
    first, stop = torch.tensor(ranges).T[..., None]
    visible = ((first <= torch.arange(7)) & (torch.arange(7) < stop))[None, None]
    assert_follows(torch.where(visible, 0, -torch.inf) if additive else visible, visible)


def test_a_long_mask_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(_masks, "_ELEMENTS_AT_ONCE", 50)
    arguments = {"batch_size": 1, "q_length": 11, "kv_length": 11, "local_size": 4}
    arguments["mask_function"] = masking_utils.sliding_window_causal_mask_function(4)
    mask = _masks.make(**arguments)
    assert isinstance(mask.layout, _layouts.Band)
    assert_follows(mask, masking_utils.sdpa_mask(**arguments))


def test_packed_sequences_take_one_run_each():
    groups = torch.tensor([[0] * 5 + [1] * 9 + [2] * 2])
    function = masking_utils.and_masks(
        masking_utils.causal_mask_function, masking_utils.packed_sequence_mask_function(groups)
    )
    layout = _masks.make(batch_size=1, q_length=16, kv_length=16, mask_function=function).layout
    assert (layout.diagonal.offsets.tolist(), layout.blocks) == ([0, 5, 14, 16], None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_changes_in_place_is_read_again(mode):
    with mode():
        visible = torch.ones(1, 1, 5, 5, dtype=torch.bool)
        assert_follows(visible, visible)
        assert_follows(visible.tril_(), visible)


def test_options_decide_when_there_is_no_mask():
    full = torch.ones(1, 1, 6, 6, dtype=torch.bool)
    assert_follows(None, full, dim=11)
    assert_follows(None, full.tril().triu(-2), is_causal=True, sliding_window=3)
    assert_follows(None, full.tril(2).triu(-2), sliding_window=3)
    blocks = torch.block_diag(torch.ones(2, 2), torch.ones(4, 4)).bool()[None, None]
    assert_follows(None, blocks, cu_seq_lens_q=torch.tensor([0, 2, 6]), cu_seq_lens_k=torch.tensor([0, 2, 6]))


def test_autocast_decides_the_dtype():
    q, k, v = (x.float() for x in tensors(1, 3, 3))
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = _layer.attend(LAYER, q, k, v.bfloat16())
    expected, _ = _layer.attend(LAYER, q.bfloat16(), k.bfloat16(), v.bfloat16())
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_mask": torch.ones(2)}, "`head_mask`"),
        ({"position_bias": torch.ones(1, 2, 3, 4)}, "adds no bias"),
        ({"indices": torch.ones(3)}, "`indices`"),
        ({"is_causal": True}, "where 3 queries stand among 4 keys"),
        ({"attention_mask": torch.full((1, 1, 3, 4), -0.5)}, "adds no bias"),
        ({"attention_mask": torch.zeros(1, 2, 3, 4)}, "one mask for all heads"),
        ({"attention_mask": torch.ones(1, 4)}, "must broadcast to"),
        (
            {"attention_mask": torch.tensor([[[[1, 1, 0, 0], [1, 0, 1, 0], [1] * 4]]]).bool()},
            "query 1 of row 0",
        ),
        ({"attention_mask": _masks.make(batch_size=1, q_length=3, kv_length=3)}, "was made for"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _layer.attend(LAYER, *tensors(1, 3, 4), **options)
