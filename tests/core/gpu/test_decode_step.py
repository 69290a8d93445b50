"""Whole steps, in which what append_kv and move_kv write is what paged_attention reads."""

import runpy

import pytest
import torch
from tests.support.paths import ROOT

import attngen
from attngen import reference
from attngen._core.verifying.twins import Arena
from attngen._families.cache.cases.append_kv import AppendCase

HEADS, KV_HEADS, DIM = 8, 2, 128


def replayable(step, device):
    """Captures `step` without running it first. On the CPU path, each replay just runs it."""
    if device.type != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def assert_near(out, exact):
    """The weights and the output are each rounded to bfloat16."""
    bound = torch.finfo(torch.bfloat16).eps * exact.abs().max().item()
    torch.testing.assert_close(out.double().cpu(), exact.cpu(), atol=bound, rtol=0)


def test_the_example_runs(device, capsys):
    runpy.run_path(str(ROOT / "examples/decode_step.py"))
    assert "Lengths [34, 9, 18]" in capsys.readouterr().out


@pytest.mark.parametrize("kv_dtype", ["same", "fp8", "e5m2", "int8", "nvfp4"])
def test_one_graph_appends_and_attends_as_lengths_change(device, kv_dtype):
    case = AppendCase(kv_dtype=kv_dtype, lengths=(20, 20, 20), scales="head")
    live, twin = case.arguments(Arena(device)), case.arguments(Arena("cpu"))
    out = torch.empty_like(live["q"])

    def attend(paged_attention, arguments, q, **options):
        shared = {name: value for name, value in arguments.items() if name not in ("q", "k", "v")}
        del shared["rope"], shared["rope_interleaved"]
        return paged_attention(q, **shared, causal=True, max_seqlen_q=20, **options)

    def step():
        attngen.append_kv(**live)
        attend(attngen.paged_attention, live, live["q"], out=out)

    replay, lengths = replayable(step, device), torch.zeros(3, dtype=torch.int32)
    for new in ([15, 0, 20], [1, 0, 1], [1, 17, 1], [3, 1, 0], [0, 0, 0], [1, 1, 1]):
        offsets = torch.tensor([0, *new]).cumsum(0)
        lengths += offsets.diff()
        inputs = {name: torch.randn(twin[name].shape) for name in "qkv"}
        for name, value in (inputs | {"cu_seqlens_q": offsets, "kv_lens": lengths}).items():
            live[name].copy_(twin[name].copy_(value))
        replay()
        reference.append_kv(**twin)
        for name in ("q", "k_cache", "v_cache"):
            assert torch.equal(live[name].cpu().view(torch.uint8), twin[name].view(torch.uint8)), name
        if rows := sum(new):
            assert_near(out[:rows], attend(reference.paged_attention, twin, twin["q"].double())[:rows])


def test_a_graph_of_tree_steps_equals_decoding_the_accepted_tokens(device):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    # Draft 0 has the children 1 and 2, and draft 2 has the children 3 and 4.
    depths, tree_mask = ints([[0, 1, 1, 2, 2]]), ints([[[0b1], [0b11], [0b101], [0b1101], [0b10101]]])
    rope = attngen.rope.plain(DIM, 16, device=device)
    caches = torch.full((2, 4, 4, KV_HEADS, DIM), torch.nan, dtype=torch.bfloat16, device=device)
    qkv = torch.empty(1, 5, HEADS + 2 * KV_HEADS, DIM, dtype=torch.bfloat16, device=device)
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=-2)
    table, prefix, accepted, out = ints([[2, 0, 3, 1]]), ints([0]), ints([[-1] * 3]), torch.empty_like(q)

    def step():
        attngen.append_kv(k, v, *caches, table, prefix + 5, q=q, rope=rope, positions=prefix + depths)
        attngen.paged_attention(q, *caches, table, prefix + 5, causal=True, tree_mask=tree_mask, out=out)
        attngen.move_kv(caches, table, prefix, accepted)

    replay, inputs, outs = replayable(step, device), [], []
    for path in ([0, 2, 4], [0, 1], [0, 2, 3], [0], [0, 2]):
        inputs.append(qkv.normal_()[:, path])
        accepted.copy_(ints([path + [-1] * (3 - len(path))]))
        replay()
        outs.append(out[:, path])
        prefix += len(path)

    all_q, all_k, all_v = torch.cat(inputs, 1).cpu().split([HEADS, KV_HEADS, KV_HEADS], dim=-2)
    rope, positions = attngen.rope.plain(DIM, 16), torch.arange(all_q.shape[1])[None]
    all_q, all_k = (reference.rope.rotate(x, rope, positions).double() for x in (all_q, all_k))
    assert_near(torch.cat(outs, 1), reference.attention(all_q, all_k, all_v.double(), causal=True))
