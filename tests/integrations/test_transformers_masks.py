"""The attention function on its own, against a dense mask."""

import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

from attngen.integrations import _layer, _layouts, _masks, _spans

LAYER = torch.nn.Module().eval()


def tensors(batch, queries, keys, dim=8):
    torch.manual_seed(0)
    return [torch.randn(batch, 2, tokens, dim, dtype=torch.float64) for tokens in (queries, keys, keys)]


def assert_follows(mask, visible, dim=8, added=0, written=None, **options):
    q, k, v = tensors(len(visible), *visible.shape[2:], dim)
    weights = (q @ k.mT / dim**0.5 + added).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num(0)
    expected = (weights @ v).transpose(1, 2)
    if written is not None:
        k[:, :, written:] = v[:, :, written:] = torch.nan
    found, _ = _layer.attend(LAYER, q, k, v, mask, **options)
    torch.testing.assert_close(found, expected)


def in_graph(is_so):
    """Where nothing can be read from the device."""
    return mock.patch.object(_layouts, "can_wait", lambda _: not is_so)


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


@settings(max_examples=500)
@given(mask_arguments(), st.booleans(), st.booleans())
def test_every_mask_of_transformers_is_followed_exactly(arguments, is_in_graph, is_biased):
    """Slots of a static cache that no query sees hold NaN."""
    visible = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
    written = int(arguments["q_offset"]) + arguments["q_length"] - arguments["kv_offset"]
    options = {"written": None if visible[..., written:].any() else written}
    if is_biased:
        bias = torch.randn(1, *visible.shape[2:], 2, dtype=torch.float64).permute(0, 3, 1, 2)
        options |= {"position_bias": bias, "added": bias}
    with in_graph(is_in_graph):
        assert_follows(_masks.make(**arguments), visible, **options)


@given(mask_arguments(), st.booleans(), st.sets(st.integers(0, 11)))
def test_offsets_split_any_mask(arguments, is_in_graph, cuts):
    queries = arguments["q_length"]
    arguments |= {"kv_length": queries, "q_offset": 0, "kv_offset": 0}
    offsets = torch.tensor(sorted({0, 2 * queries, *(cut for cut in cuts if cut < 2 * queries)}))
    numbers = torch.searchsorted(offsets, torch.arange(2 * queries), right=True).view(2, 1, queries, 1)
    visible = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False) & (numbers == numbers.mT)
    with in_graph(is_in_graph):
        assert_follows(
            _masks.make(**arguments), visible, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets.clone()
        )


@pytest.mark.parametrize(
    ("q_offsets", "k_offsets"),
    [([0, 2, 7], None), ([-1, 2, 6], None), ([0, 4, 2, 6], None), ([0, 2, 6], [0, 3, 6])],
    ids=str,
)
@pytest.mark.parametrize("is_in_graph", [False, True])
def test_bad_offsets_are_refused_or_left_for_attention_to_report(q_offsets, k_offsets, is_in_graph):
    offsets = {
        "cu_seq_lens_q": torch.tensor(q_offsets),
        "cu_seq_lens_k": torch.tensor(k_offsets or q_offsets),
    }
    with (
        in_graph(is_in_graph),
        pytest.raises(ValueError, match="kv_lens" if is_in_graph else "cu_seq_lens_q"),
    ):
        _layer.attend(LAYER, *tensors(1, 6, 6), _masks.make(batch_size=1, q_length=6, kv_length=6), **offsets)


def test_a_wide_offset_does_not_wrap_around():
    with pytest.raises(ValueError, match="cu_seqlens"):
        _layer.attend(LAYER, *tensors(1, 6, 6), cu_seq_lens_q=torch.tensor([0, 2**32 + 6]))


@pytest.mark.parametrize("shape", [(2, 2, 19, 37), (1, 2, 1, 37), (2, 1, 19, 37), (2, 1, 19, 1)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "hiding", "adding", "adding to a position bias"])
@pytest.mark.parametrize("is_in_graph", [False, True])
def test_any_mask_tensor_is_followed_exactly(shape, kind, is_in_graph):
    torch.manual_seed(1)
    mask = visible = torch.rand(shape) < 0.6
    options = {"added": torch.randn(shape) * kind.startswith("adding")}
    if kind != "bool":
        mask = options["added"].masked_fill(~visible, torch.finfo(torch.float32).min)
    if kind.endswith("bias"):
        bias = torch.randn(1, 2, 19, 37)
        options = {"added": options["added"] + bias, "position_bias": bias}
    with in_graph(is_in_graph):
        assert_follows(mask, visible.expand(2, 2, 19, 37), **options)


def test_a_mask_tensor_is_not_kept_alive():
    mask = torch.randn(1, 1, 3, 4)
    _layer.attend(LAYER, *tensors(1, 3, 4), mask)
    reference = weakref.ref(mask)
    del mask
    assert reference() is None


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=9), st.booleans())
def test_any_range_for_each_query_is_followed_exactly(ranges, additive):
    first, stop = torch.tensor(ranges).T[..., None]
    visible = ((first <= torch.arange(7)) & (torch.arange(7) < stop))[None, None]
    assert_follows(torch.where(visible, 0, -torch.inf) if additive else visible, visible)


@pytest.mark.parametrize("length", [32, 33, 50])
@pytest.mark.parametrize("is_in_graph", [False, True])
def test_a_long_mask_is_read_in_pieces(monkeypatch, length, is_in_graph):
    monkeypatch.setattr(_spans, "_ELEMENTS_AT_ONCE", 50)
    arguments = {"batch_size": 1, "q_length": length, "kv_length": length, "local_size": 4}
    arguments["mask_function"] = masking_utils.sliding_window_causal_mask_function(4)
    with in_graph(is_in_graph):
        pattern = _masks.make(**arguments)
    assert (pattern.layout.mask is not None) == is_in_graph
    assert_follows(pattern, masking_utils.sdpa_mask(**arguments))


def test_common_masks_need_no_bits():
    def layout(function, padding=0, **options):
        real = torch.arange(16)[None] >= padding
        sizes = {"batch_size": 1, "q_length": 16, "kv_length": 16}
        return _masks.make(**sizes, mask_function=function, attention_mask=real, **options).layout

    causal, groups = masking_utils.causal_mask_function, torch.tensor([[0] * 5 + [1] * 9 + [2] * 2])
    left = layout(causal, 3)
    assert (left.kv_starts.item(), left.kv_lens.item(), left.mask) == (3, 13, None)
    packed = layout(masking_utils.and_masks(causal, masking_utils.packed_sequence_mask_function(groups)))
    assert (packed.cu_seqlens_q.tolist(), packed.longest) == ([0, 5, 14, 16], 9)
    chunked = layout(masking_utils.chunked_causal_mask_function(4, torch.tensor([3])), 3, local_size=4)
    assert (chunked.chunk_size, chunked.mask) == (4, None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_changes_in_place_is_read_again(mode):
    with mode():
        visible = torch.ones(1, 1, 5, 5, dtype=torch.bool)
        assert_follows(visible, visible)
        assert_follows(visible.tril_(), visible)


@pytest.mark.parametrize("visible", [torch.tensor(True), torch.tensor(0.0)], ids=["bool", "float"])
def test_indices_hide_the_keys_that_the_mask_still_shows(visible):
    q, k, v = tensors(1, 2, 4)
    indices, mask = torch.tensor([[[3, -1, 0], [1, 1, 4]]]), visible.expand(1, 1, 2, 4)
    found, _ = _layer.attend(LAYER, q, k, v, mask, indices=indices)
    expected, _ = _layer.attend(LAYER, q, k, v, torch.tensor([[[[1, 0, 0, 1], [0, 1, 0, 0]]]]).bool())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("queries", [0, slice(None, 2), slice(None, None, 2), slice(3, None)], ids=str)
def test_a_mask_is_cut_to_its_last_queries_alone(queries):
    mask = _masks.make(batch_size=1, q_length=3, kv_length=3)
    assert mask[:, :, -2:, :].shape == (1, 1, 2, 3)
    with pytest.raises(ValueError, match="works on its attention mask"):
        mask[:, :, queries, :]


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
        ({"position_bias": torch.ones(1, 3, 3, 4)}, "position_bias must broadcast"),
        ({"indices": torch.ones(3)}, "`indices`"),
        ({"is_causal": True}, "where 3 queries stand among 4 keys"),
        ({"attention_mask": torch.ones(1, 1, 3, 4).long()}, "bool or floating-point"),
        ({"attention_mask": torch.zeros(1, 3, 3, 4)}, "must broadcast to"),
        ({"attention_mask": torch.ones(1, 4)}, "must broadcast to"),
        (
            {"position_bias": torch.ones(1, 2, 3, 4), "cu_seq_lens_q": torch.tensor([0, 3])},
            "needs an attention_mask",
        ),
        ({"attention_mask": _masks.make(batch_size=1, q_length=3, kv_length=3)}, "was made for"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _layer.attend(LAYER, *tensors(1, 3, 4), **options)
