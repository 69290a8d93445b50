"""Gradients under graphs, the compiler, checkpointing, the drop-ins and Transformers."""

import copy
import random
import runpy
from functools import partial

import pytest
import torch
from tests.families.attention.training.gpu.inputs import leaves
from tests.support.paths import ROOT
from torch.utils.checkpoint import checkpoint

import attngen
import attngen.compat
import attngen.integrations
from attngen import reference
from attngen.compat import flash_attn, flash_attn_interface


def test_a_graph_follows_new_offsets_and_drops_other_weights_at_each_replay(cuda):
    qkv = torch.randn(600, 3, 4, 64, dtype=torch.bfloat16, device=cuda)
    offsets = torch.tensor([0, 100, 600], dtype=torch.int32, device=cuda)

    def step(dropout):
        leaf = qkv.detach().requires_grad_()
        out = attngen.attention_qkv(leaf, cu_seqlens=offsets, causal=True, dropout=dropout)
        return torch.autograd.grad(out, leaf, out)[0]

    step(None), step(0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plain, dropped = step(None), step(0.1)
    offsets.copy_(torch.tensor([0, 333, 590]))
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert plain.equal(step(None)) and not plain[590:].any() and not dropped.equal(first)


def ring(q, k, v, sinks):
    first = attngen.attention(q, k[:, :300], v[:, :300], sinks=sinks, return_softmax="lse")
    second = attngen.attention(q, k[:, 300:], v[:, 300:], return_softmax="lse")
    out, lse = attngen.merge([first[0], second[0]], [first[1], second[1]])
    return out.transpose(1, 2) * 2, lse + 1  # for the compiler to fuse, and to choose strides


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_a_ring_of_parts_has_the_gradients_of_one_pass(device, compiler):
    torch.compiler.reset()
    attend = torch.compile(ring, fullgraph=True, dynamic=True, backend=compiler) if compiler else ring
    for tokens in (700, 531):
        inputs = [*leaves(device, 3, tokens, 4, 2, 128), torch.randn(4, device=device, requires_grad=True)]
        wide = [x.detach().double().requires_grad_() for x in inputs]
        out, lse = reference.attention(*wide[:3], sinks=wide[3], return_softmax="lse")
        with torch.compiler.set_stance("default" if tokens == 700 else "fail_on_recompile"):
            results = attend(*inputs)
        upstream = [torch.randn_like(x) for x in results]
        exact = torch.autograd.grad((out.transpose(1, 2) * 2, lse), wide, [x.double() for x in upstream])
        found = torch.autograd.grad(results, inputs, upstream)
        assert all((x - y).norm() < 0.01 * y.norm() for x, y in zip(found, exact, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_gives_the_same_bits(cuda, reentrant):
    attend, found = partial(attngen.attention, causal=True, dropout=0.3), []
    for run in (attend, partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(3)
        inputs = leaves(cuda, 2, 300, 4, 2, 64, torch.float32)
        with torch.autocast("cuda", torch.bfloat16):
            out = run(*inputs)
        out.square().sum().backward()
        found.append([x.grad for x in inputs])
    assert out.dtype == torch.bfloat16 and all(x.any() for x in found[0]) and all(map(torch.equal, *found))


def test_the_traced_operator_passes_opcheck(device):
    call = "q k v causal scale", leaves(device, 2, 150, 4, 2, 64), [1], [0.2], None, [2, 150, 4, 64]
    torch.library.opcheck(torch.ops.attngen.attention.default, call)


@pytest.mark.parametrize("module", [flash_attn, flash_attn_interface], ids=["2", "3"])
def test_flash_attention_s_functions_train(device, module):
    inputs = leaves(device, 2, 300, 4, 2, 64)
    offsets = torch.tensor([0, 300, 600], dtype=torch.int32, device=device)
    ragged = [x.flatten(0, 1) for x in inputs]
    own = attngen.attention(*inputs, causal=True)
    upstream = torch.randn_like(own)
    expected = torch.autograd.grad(own, inputs, upstream)
    for out in (
        module.flash_attn_func(*inputs, causal=True),
        module.flash_attn_varlen_func(*ragged, offsets, offsets, 300, 300, causal=True).view_as(own),
    ):
        torch.testing.assert_close(torch.autograd.grad(out, inputs, upstream), expected, atol=0.02, rtol=0.02)


def test_routed_sdpa_trains_on_attngen(cuda):
    q, k, v = (x.transpose(1, 2) for x in leaves(cuda, 2, 300, 4, 4, 64))
    with attngen.compat.sdpa.routed():
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    own = attngen.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True)
    assert all(map(torch.equal, *(torch.autograd.grad(x.sum(), (q, k, v)) for x in (out, own))))


def test_the_example_s_losses_follow_eager_attention_s(cuda):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/fine_tune.py"))
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3)  # SmolLM2-135M's
    with cuda:
        eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    attngen.integrations.transformers.register()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("attngen")
    shuffler = random.Random(0)
    documents = [[shuffler.randrange(50) for _ in range(shuffler.randrange(9, 700))] for _ in range(30)]
    rows = list(example["packed"](documents, 1024))[:6]
    found, expected = (list(example["train"](model, rows)) for model in (ours, eager))
    assert found == pytest.approx(expected, rel=0.005) and found[-1] < found[0] - 1
