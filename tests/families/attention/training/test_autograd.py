"""Gradients through autograd, on the CPU path."""

import math
from functools import partial

import pytest
import torch
from tests.families.attention.training import large_scores
from torch.utils.checkpoint import checkpoint

import attngen
from attngen import reference
from attngen._families.attention.cases.backward import merging
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.backward.comparison import verify
from attngen._families.attention.cases.case import Case


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def gradients(results, leaves):
    generator = torch.Generator().manual_seed(1)
    results = results if isinstance(results, tuple) else (results,)
    seeds = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results]
    return torch.autograd.grad(results, leaves, seeds)


OPTIONS = {
    "causal": {"causal": True},
    "window, softcap": {"window": (2, 1), "softcap": 1.5, "scale": 0.9},
    "chunks, key ranges": {"causal": True, "chunk_size": 3, "key_ranges": ints([[[0, 2]] * 5] * 2)},
    "mask": {"mask": attngen.Mask.from_bool(torch.arange(35).view(1, 1, 5, 7) % 3 > 0)},
    "padding": {"causal": True, "q_lens": ints([5, 2]), "kv_starts": ints([4, 1]), "kv_lens": ints([3, 0])},
    "dropout": {"dropout": 0.4, "dropout_seed": torch.tensor([7])},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("bias", [(2, 4, 5, 7), (1, 4, 1, 7), (2, 1, 5, 1)], ids=str)
def test_every_gradient_agrees_with_finite_differences(options, bias):
    shapes = {"q": (2, 5, 4, 3), "k": (2, 7, 2, 3), "v": (2, 7, 2, 2), "bias": bias}
    shapes["sinks"] = (2, 5, 4) if bias[3] == 1 and "q_lens" not in options else (4,)
    shapes |= {"alibi_slopes": (2, 4) if bias[0] == 1 else (4,), "distance_bias": (4, 5)}

    def attend(*tensors):
        return attngen.attention(**dict(zip(shapes, tensors, strict=True)), return_softmax="lse", **options)

    assert torch.autograd.gradcheck(attend, [leaf(*shape) for shape in shapes.values()], fast_mode=True)


def test_the_reference_passes_the_check_of_the_kernels_and_a_wrong_gradient_does_not(monkeypatch):
    case = Case(((40, 50), (9, 3), (0, 4)), dim=16, padded=True, ragged_q=True, sinks=True, bias="same")
    call = BackwardCall(case.but(return_softmax="lse"), "cpu", ["sinks", "bias"])
    verify(call)
    run = call.run_guarded
    for name in call.inputs:
        monkeypatch.setattr(
            call, "run_guarded", lambda name=name: (run(), call.guarded[name].tensor.mul_(1.1))
        )
        with pytest.raises(AssertionError, match=f"  {name}: "):
            verify(call)


def test_packed_forms_get_one_gradient_for_their_tensor():
    offsets = ints([0, 2, 2, 6])
    for name, shapes, options in (
        ("attention_qkv", [(2, 6, 3, 2, 8)], {}),
        ("attention_qkv", [(7, 8, 8)], {"kv_heads": 2, "cu_seqlens": offsets}),
        ("attention_kv", [(2, 3, 4, 8), (2, 6, 2, 2, 8)], {}),
    ):
        leaves = [leaf(*shape) for shape in shapes]
        found, expected = (
            gradients(getattr(module, name)(*leaves, causal=True, **options), leaves)
            for module in (attngen, reference)
        )
        torch.testing.assert_close(found, expected)


def test_rows_that_see_no_key_get_zeros():
    q, k, v = leaf(1, 5, 2, 8), leaf(1, 2, 2, 8), leaf(1, 2, 2, 8)
    out, lse = attngen.attention(q, k, v, causal=True, return_softmax="lse")
    found = torch.autograd.grad((out, lse), (q, k, v), (torch.ones_like(out), lse.exp() / lse.exp()))
    assert not found[0][:, :3].any() and all(x.isfinite().all() for x in found)


@pytest.mark.parametrize("value", large_scores.HIDING)
def test_rows_that_a_finite_bias_hides(value):
    large_scores.check_left_padding("cpu", value, torch.bfloat16, torch.float32, 16, 40)


def test_scores_far_above_the_usual():
    large_scores.check_tied_keys("cpu", 2.0**34, 16, 60)


def in_parts(q, k, v, stacks=False):
    """Of three parts, the last has no keys."""
    pieces = zip(k.tensor_split([3, 9], 1), v.tensor_split([3, 9], 1), strict=True)
    outs, lses = zip(*(attngen.attention(q, *kv, return_softmax="lse") for kv in pieces), strict=True)
    return attngen.merge(torch.stack(outs), torch.stack(lses)) if stacks else attngen.merge(outs, lses)


@pytest.mark.parametrize("stacks", [False, True])
def test_merged_parts_have_the_gradients_of_one_pass(stacks):
    leaves = leaf(2, 4, 2, 8), leaf(2, 9, 1, 8), leaf(2, 9, 1, 8)
    expected = gradients(attngen.attention(*leaves, return_softmax="lse"), leaves)
    torch.testing.assert_close(gradients(in_parts(*leaves, stacks), leaves), expected)


def test_the_gradients_of_a_merge_pass_the_check_of_its_kernel(monkeypatch):
    monkeypatch.setattr(merging, "expect_kernel", lambda *_: None)
    merging.verify({}, "cpu")


def test_a_part_s_gradients_follow_from_the_merged_result():
    q, k, v = leaves = leaf(2, 4, 2, 8), leaf(2, 9, 1, 8), leaf(2, 9, 1, 8)
    out, lse = attngen.attention(q, k, v, return_softmax="lse")
    expected = torch.autograd.grad(out, leaves, out)
    with torch.no_grad():
        parts = [
            attngen.attention_backward(out, q, k[:, s], v[:, s], out, lse) for s in (slice(4), slice(4, 9))
        ]
    found = parts[0].q + parts[1].q, *(torch.cat([part[i] for part in parts], 1) for i in (1, 2))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(reentrant):
    x, attend = leaf(2, 9, 3, 2, 8), partial(attngen.attention_qkv, dropout=0.5)
    results = []
    for run in (attend, partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(3)
        run(x).square().sum().backward()
        results.append(x.grad)
        x.grad = None
    assert results[0].equal(results[1])


def test_one_compiled_graph_has_the_gradients_of_eager_mode():
    def layer(q, k, v, sinks, offsets):
        ragged = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets)
        own = attngen.attention(q[0], q[0], q[0], sinks=sinks, window=(3, 0), softcap=2.0, **ragged)
        return own + in_parts(q, k, v)[0]

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        leaves = leaf(2, tokens, 2, 8), leaf(2, 12, 2, 8), leaf(2, 12, 2, 8), leaf(2)
        found, expected = (gradients(run(*leaves, ints([0, 2, tokens])), leaves) for run in (compiled, layer))
        torch.testing.assert_close(found, expected)


def test_the_traced_operator_passes_opcheck():
    reads = [leaf(2, 5, 2, 8, dtype=torch.float32) for _ in range(3)]
    call = "q k v causal scale", reads, [1], [0.5], None, [2, 5, 2, 8]
    torch.library.opcheck(torch.ops.attngen.attention.default, call)


def test_autocast_narrows_float32_inputs_and_their_gradients_stay_float32():
    q, k = (leaf(1, 5, 2, 8, dtype=torch.float32) for _ in range(2))
    v = leaf(1, 5, 2, 8, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert attngen.attention(q, k, k).dtype == torch.bfloat16
        out = attngen.attention(q, k, v)
    expected = attngen.attention(q.half(), k.half(), v)
    torch.testing.assert_close(gradients(out, (q, k, v)), gradients(expected, (q, k, v)), rtol=0, atol=0)


def paged(q):
    return attngen.paged_attention(q, q, q, ints([[0]]), ints([4]), causal=True)


WITHOUT_GRADIENTS = {
    "with page_table": paged,
    "with skip_softmax": lambda q: attngen.attention(q, q, q, skip_softmax=1.0),
    "with 8-bit queries": lambda q: attngen.attention(*[q.to(torch.float8_e4m3fn)] * 3),
    "with stats": lambda q: attngen.attention(q, q, q, return_softmax="stats")[0],
    "with out": lambda q: attngen.attention(q, q, q, out=torch.empty_like(q)),
    "above head size 256": lambda q: attngen.attention(q, q, q.repeat(1, 1, 1, 17)),
    "in a merge with stats": lambda q: attngen.merge([q], [torch.ones(1, 4, 2, 2)])[0],
}


@pytest.mark.parametrize("reason", WITHOUT_GRADIENTS)
def test_what_has_no_gradient_runs_and_backward_names_it(reason):
    out = WITHOUT_GRADIENTS[reason](leaf(1, 4, 2, 16, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match=f"forward-only {reason}"):
        out.sum().backward()


def test_a_compiled_graph_names_it_too():
    torch.compiler.reset()
    out = torch.compile(paged, fullgraph=True, backend="aot_eager")(leaf(1, 4, 2, 16))
    with pytest.raises(RuntimeError, match="forward-only with page_table"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    q = leaf(1, 4, 2, 8)
    (first,) = torch.autograd.grad(attngen.attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.sum().backward()
    (first,) = torch.autograd.grad(attngen.merge([q], [q[..., 0]])[0].square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="forward-only in a second derivative"):
        first.sum().backward()


def test_an_infinite_sink_takes_the_gradient_of_the_lse():
    q, sinks = leaf(1, 4, 2, 8), torch.tensor([math.inf, -math.inf], dtype=torch.float64, requires_grad=True)
    results = attngen.attention(q, q, q, sinks=sinks, return_softmax="lse")
    of_q, of_sinks = torch.autograd.grad(results, (q, sinks), [torch.ones_like(x) for x in results])
    assert of_sinks.tolist() == [4, 0] and not of_q[:, :, 0].any() and of_q.isfinite().all()
