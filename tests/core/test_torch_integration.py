"""The CPU path, gradients and torch.compile, which take the same route through Python as CUDA tensors."""

import pytest
import torch

import attngen
from attngen import reference
from attngen._core.arguments import Signature
from attngen_families.attention.attention import Attention

FORWARD_ONLY = "attngen is forward-only"


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def calls(batch):
    q, k = randn(batch, 8, 5, 32).transpose(1, 2), randn(batch, 7, 2, 32)
    pages = (randn(batch, 16, 2, 32), randn(batch, 16, 2, 64), ints(range(batch))[:, None], ints([9] * batch))
    patterns = {
        "chunk_size": 3,
        "key_ranges": ints([[[0, 2]] * 5] * batch),
        "mask": attngen.Mask.from_bool(randn(batch, 1, 5, 64) > -1),
        "bias": randn(batch, 8, 1, 64),
        "distance_bias": randn(8, 5).float(),
    }
    lists = {"key_blocks": ints([[[0], [-1]]] * batch), "key_block_size": 16}
    return {
        "patterns": ("attention", (q, k, randn(batch, 7, 2, 16)), patterns),
        "lists": ("paged_attention", (q, *pages), {"causal": False, "mask": patterns["mask"], **lists}),
        "separate": (
            "attention",
            (q, k, randn(batch, 7, 2, 16)),
            {"window": (2, 1), "return_softmax": "lse"},
        ),
        "stacked": ("attention_qkv", (randn(batch, 5, 3, 4, 32),), {"causal": True, "softcap": 2.0}),
        "fused": (
            "attention_qkv",
            (randn(batch + 9, 12, 32),),
            {"kv_heads": 2, "cu_seqlens": ints([0, 4, batch + 9])},
        ),
        "kv": ("attention_kv", (q, randn(batch, 7, 2, 4, 32)), {"return_softmax": "stats"}),
        "paged": ("paged_attention", (q, *pages), {"causal": True, "out_dtype": torch.float8_e4m3fn}),
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(part.is_contiguous() for part in (actual if isinstance(actual, tuple) else [actual]))


@pytest.mark.parametrize("case", calls(2))
def test_cpu_tensors_run_the_reference(case):
    name, args, options = calls(2)[case]
    assert_same(getattr(attngen, name)(*args, **options), getattr(reference, name)(*args, **options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_nothing(dtype):
    q, k = attngen.indexer.quantize(randn(5, 8, 128)), attngen.indexer.quantize(randn(9, 128))
    tokens = randn(1, 2, 512), randn(1, 2, 64)

    def results():
        cache = torch.zeros(1, 4, 1, 576).bfloat16()
        attngen.mla.append(*tokens, cache, ints([[0]]), ints([2]))
        return cache, attngen.indexer.logits(q, k, randn(5, 8).float(), ints([0] * 5), ints([9] * 5))

    expected = results()
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_backward_refuses_a_saved_tensor_that_was_written():
    q, cache = randn(1, 2, 4, 32), randn(2, 1, 4, 4, 32)
    saved = (q * torch.ones((), requires_grad=True)).sum()
    attngen.append_kv(
        q.clone(), q.clone(), *cache, ints([[0]]), ints([2]), q=q, rope=attngen.rope.plain(32, 4)
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_the_callers_output_is_filled_and_returned():
    q, out = randn(2, 5, 4, 32), torch.zeros(2, 10, 4, 32).bfloat16()[:, ::2]
    assert attngen.attention(q, q, q, out=out) is out
    assert out.equal(reference.attention(q, q, q))


def test_mixed_devices_are_refused():
    q = randn(2, 5, 4, 32)
    with pytest.raises(ValueError, match="v must be on cpu like q, got meta"):
        attngen.attention(q, q, q.to("meta"))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("tracked", ["q", "k", "v", "sinks", "bias"])
@pytest.mark.parametrize("result", [0, 1])
def test_backward_raises_rather_than_dropping_a_gradient(compiled, tracked, result):
    inputs = {name: randn(2, 5, 4, 32) for name in "qkv"} | {"sinks": torch.zeros(4)}
    inputs["bias"] = randn(1, 4, 5, 5) if tracked == "bias" else None
    expected = attngen.attention(**inputs, return_softmax="stats")
    inputs[tracked].requires_grad_()
    torch.compiler.reset()
    attend = torch.compile(attngen.attention, fullgraph=True, backend="aot_eager", disable=not compiled)
    results = attend(**inputs, return_softmax="stats")
    assert_same(results, expected)
    with pytest.raises(RuntimeError, match=FORWARD_ONLY):
        results[result].sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_tracked_when_gradients_are_off(mode):
    q = randn(2, 5, 4, 32).requires_grad_()
    with mode():
        assert not attngen.attention(q, q, q).requires_grad


@pytest.mark.parametrize("case", calls(2))
def test_one_compiled_graph_serves_every_batch(case):
    name, _, _ = calls(2)[case]
    operation = getattr(attngen, name)
    torch.compiler.reset()
    compiled = torch.compile(operation, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(11, "default"), (2, "fail_on_recompile"), (17, "fail_on_recompile")]:
        _, args, options = calls(batch)[case]
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*args, **options), operation(*args, **options))


def test_masks_and_biases_can_be_made_inside_a_compiled_graph():
    def layer(q, dense, table):
        bias = attngen.t5_bias(table, max_distance=8, bidirectional=True)
        return attngen.attention(q, q, q, mask=attngen.Mask.from_bool(dense), distance_bias=bias)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (40, 21):
        args = randn(2, tokens, 4, 32), randn(2, 1, tokens, tokens) > 0, randn(8, 4)
        assert_same(compiled(*args), layer(*args))


def test_the_operator_passes_torchs_own_checks():
    q, k = randn(2, 8, 5, 32).transpose(1, 2), randn(2, 7, 2, 32)
    given = {
        "q": q,
        "k": k,
        "v": k.clone(),
        "out": torch.zeros(q.shape).bfloat16(),
        "lse": torch.zeros(2, 5, 8),
    }
    arguments = "attention", *Signature(Attention).sorted_by_type(given | {"causal": True}), None, 0
    assert set(torch.library.opcheck(torch.ops.attngen.run, arguments).values()) == {"SUCCESS"}
