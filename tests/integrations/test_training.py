"""The drop-ins and Transformers' models train unchanged, on the CPU path."""

import copy
import runpy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from tests.support import real_model, small_models
from tests.support.paths import ROOT
from tests.support.small_models import inputs, on_attngen

from attngen import compat, reference
from attngen.compat import flash_attn as fa2
from attngen.compat import flash_attn_interface as fa3


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_gradients(found, expected, leaves):
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in (found, expected)))


@pytest.mark.parametrize("dim", [16, 13], ids=["as it is", "padded"])
def test_flash_attention_s_functions(dim):
    qkv, offsets = leaf(2, 6, 3, 2, dim), torch.tensor([0, 6, 12], dtype=torch.int32)
    q, k, v = qkv.unbind(2)
    ragged = [x.flatten(0, 1) for x in (q, k, v)]
    options = {"causal": True, "window_size": (3, 0), "softcap": 2.0, "deterministic": True}
    for out in (
        fa2.flash_attn_func(q, k, v, **options),
        fa2.flash_attn_qkvpacked_func(qkv, **options, return_attn_probs=True)[0],
        fa2.flash_attn_varlen_kvpacked_func(
            ragged[0], qkv[:, :, 1:].flatten(0, 1), offsets, offsets, 6, 6, **options
        ),
        fa3.flash_attn_func(q, k, v, **options),
        fa3.flash_attn_varlen_func(*ragged, offsets, offsets, 6, 6, **options),
    ):
        expected = reference.attention(q, k, v, causal=True, window=(3, 0), softcap=2.0)
        assert_same_gradients(out.view_as(expected), expected, qkv)


def test_the_drop_ins_pass_dropout_on():
    q = leaf(2, 9, 2, 8)
    heads_first = [q.transpose(1, 2)] * 3
    for call in (
        lambda: fa2.flash_attn_func(q, q, q, 0.3),
        lambda: compat.scaled_dot_product_attention(*heads_first, dropout_p=0.3).transpose(1, 2),
    ):
        results = []
        for attend in (call, lambda: reference.attention(q, q, q, dropout=0.3)):
            torch.manual_seed(1)
            results.append(attend())
        assert_same_gradients(*results, q)
    with pytest.raises(NotImplementedError, match="dropout_p excludes return_attn_probs"):
        fa2.flash_attn_func(q, q, q, 0.3, return_attn_probs=True)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": leaf(4, 1, 7)}], ids=list)
def test_scaled_dot_product_attention(options):
    leaves = [leaf(2, 4, 5, 12), leaf(2, 2, 7, 12), leaf(1, 2, 7, 6)]
    found, expected = (
        attend(*leaves, enable_gqa=True, **options)
        for attend in (compat.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    assert_same_gradients(found, expected, leaves + [x for x in options.values() if x is not True])


def parameter_gradients(model, loss):
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize(
    ("kind", "form"), [("llama", "packed"), ("llama", "gaps"), ("gemma2", "left"), ("gpt_oss", "right")]
)
def test_a_decoder_with_checkpointing(kind, form):
    eager, given = small_models.decoder(kind).train(), inputs(form, 21)
    ours = on_attngen(eager)
    ours.gradient_checkpointing_enable()
    found, expected = (
        parameter_gradients(model, small_models.after_left_padding(logits, given).square().mean())
        for model, logits in ((ours, ours(**given).logits), (eager, small_models.eager_logits(eager, given)))
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_t5_learns_its_position_bias():
    eager, given = small_models.t5(), inputs("right", 13)
    found, expected = (
        parameter_gradients(model, model(**given, labels=given["input_ids"]).loss)
        for model in (on_attngen(eager), eager)
    )
    assert any("relative_attention_bias" in name for name in found)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_attention_dropout_acts_in_training_mode_alone():
    ours, given = on_attngen(small_models.decoder("llama", attention_dropout=0.5)), inputs("plain", 5)
    assert ours(**given).logits.equal(ours(**given).logits)
    ours.train()
    assert not ours(**given).logits.equal(ours(**given).logits)


def test_the_example_s_losses_follow_eager_attention_s_with_trained_weights():
    example, (tokenizer, model) = runpy.run_path(str(ROOT / "examples/fine_tune.py")), real_model.load()
    documents = [tokenizer(text).input_ids[:12] for text in topics["execmodel"].split("\n\n")[:9]]
    (row, *_), losses = example["packed"](documents, 32), []
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    for each in (on_attngen(eager), eager):
        losses.append(list(example["train"](each, [row] * 3)))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[0][-1] < losses[0][0]
