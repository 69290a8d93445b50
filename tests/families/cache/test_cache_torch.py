"""torch.compile and gradients, which take the same route through Python on the CPU as on a GPU."""

from functools import partial

import pytest
import torch
from tests.support import compiled_step
from torch.utils._pytree import tree_map_only

import attngen
from attngen._core.verifying.twins import Arena
from attngen._families.cache.cases.append_kv import AppendCase
from attngen._families.cache.cases.move_kv import CompactCase, MoveCase

ROPE = attngen.rope.plain(32, 16)

map_tensors = partial(tree_map_only, torch.Tensor)


def step(qkv, caches, table, lengths, prefixes, accepted):
    q, k, v = qkv.split([4, 2, 2], dim=-2)
    q = attngen.append_kv(k, v, caches[0], caches[1], table, lengths, q=q, rope=ROPE)
    other_q = attngen.rope.rotate(q, ROPE, accepted)
    parts = [
        attngen.paged_attention(x, caches[0], caches[1], table, lengths, causal=True, return_softmax="lse")
        for x in (q, other_q)
    ]
    attngen.move_kv(caches, table, prefixes, accepted)
    return attngen.merge([part[0] for part in parts], [part[1] for part in parts])


def step_arguments(batch):
    torch.manual_seed(batch)
    table = torch.arange(batch, dtype=torch.int32).view(batch, 1)
    accepted = torch.tensor([[1, 0]] * batch, dtype=torch.int32)
    qkv, caches = torch.randn(batch, 2, 8, 32).bfloat16(), torch.randn(2, 20, 16, 2, 32).bfloat16()
    prefixes = table.flatten() % 9
    return qkv, caches, table, prefixes + 2, prefixes, accepted


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_batch_and_updates_the_cache_in_place(backend):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for index, batch in enumerate((3, 5, 17)):
        traced, eager = step_arguments(batch), step_arguments(batch)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(*traced)
        torch.testing.assert_close((found, traced), (step(*eager), eager), rtol=0, atol=0)
        assert not torch.equal(traced[1], step_arguments(batch)[1])


@pytest.mark.parametrize(
    ("operation", "case"),
    [
        (attngen.append_kv, AppendCase(kv_dtype="nvfp4", queries="out", positions="mrope", scales="head")),
        (attngen.append_kv, AppendCase(kv_dtype="fp8", addressing="ring", cache_layout="halves")),
        (attngen.append_kv, AppendCase(queries="in_place", addressing="slots")),
        (attngen.move_kv, MoveCase(storage="stacked", addressing="ring")),
        (attngen.compact_kv, CompactCase(storage="stacked", starts=True)),
    ],
)
def test_options_survive_compilation(operation, case):
    def own_tensors():
        arguments = case.arguments(Arena("cpu"))
        return map_tensors(torch.clone, arguments)

    traced, eager = own_tensors(), own_tensors()
    torch.compiler.reset()
    torch.compile(operation, fullgraph=True, backend="aot_eager")(**traced)
    operation(**eager)
    as_bytes = map_tensors(lambda x: x.contiguous().view(torch.uint8), (traced, eager))
    torch.testing.assert_close(*as_bytes, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["q", "q_out", "q as q_out"])
def test_a_compiled_graph_writes_the_queries_only_where_it_is_told_to(target):
    def append(q, other, k, caches, slots, positions):
        options = {"q": {}, "q_out": {"q_out": other}, "q as q_out": {"q_out": q}}[target]
        options |= {"rope": ROPE, "positions": positions, "mrope_sections": [8, 5, 3]}
        before = q.float()
        rotated = attngen.append_kv(k, k, *caches, slot_mapping=slots, q=q, **options)
        return before, rotated.float(), q.float()

    torch.compiler.reset()
    compiled = torch.compile(append, fullgraph=True, dynamic=True)
    for index, tokens in enumerate((5, 7)):
        q, other, k = torch.randn(3, tokens, 2, 32).bfloat16()
        caches, positions = torch.zeros(2, 4, 4, 2, 32).bfloat16(), torch.randint(1, 16, (3, tokens))
        traced, eager = (
            map_tensors(torch.clone, (q, other, k, caches, torch.arange(tokens), positions)) for _ in range(2)
        )
        with compiled_step.compiling_only_if(index == 0):
            found = compiled(*traced)
        torch.testing.assert_close((found, traced), (append(*eager), eager), rtol=0, atol=0)
        assert (traced[0].equal(q), traced[1].equal(other)) == (target == "q_out", target != "q_out")


def test_a_compiled_graph_moves_each_of_a_list_of_caches_once():
    def move(caches, table, prefixes, accepted, ring_size):
        attngen.move_kv([*caches, caches[0]], table, prefixes, accepted, kept_tokens=1, ring_size=ring_size)
        attngen.compact_kv(caches[1:], table, accepted[:, None, :1])

    torch.compiler.reset()
    compiled = torch.compile(move, fullgraph=True, dynamic=True)
    for index, (batch, ring_size) in enumerate([(3, 6), (7, 9)]):
        _, pool, table, _, *drafts = step_arguments(batch)
        caches = [pool[0], pool[1].float(), (pool[1] * 9).to(torch.int8)]
        traced, eager = (map_tensors(torch.clone, caches) for _ in range(2))
        with compiled_step.compiling_only_if(index == 0):
            compiled(traced, table, *drafts, ring_size)
        move(eager, table, *drafts, ring_size)
        assert all(map(torch.equal, traced, eager)) and not any(map(torch.equal, traced, caches))


def test_the_operators_pass_torchs_own_checks(monkeypatch):
    compiled_step.check_operators("cpu", monkeypatch)


def test_queries_that_are_only_read_keep_their_gradient():
    x = torch.randn(2, 2, 32).requires_grad_()
    q, k, slots = 2 * x, x.detach(), torch.arange(2)
    caches = [torch.zeros(1, 16, 2, 32) for _ in "kv"]
    options = {"slot_mapping": slots, "rope": ROPE, "positions": slots}
    attngen.append_kv(k, k, *caches, q=q, q_out=torch.empty_like(k), **options)
    q.sum().backward()
    assert x.grad.eq(2).all()


@pytest.mark.parametrize("result", ["q", "cache", "rotated"])
def test_inputs_that_require_grad_run_and_backward_raises(result):
    x = torch.randn(1, 2, 2, 32).requires_grad_()
    caches, positions = [torch.zeros(1, 16, 2, 32) for _ in "kv"], torch.tensor([[0, 1]])
    results = {
        "q": attngen.append_kv(
            x, x, *caches, slot_mapping=positions, q=x * 1, rope=ROPE, positions=positions
        ),
        "cache": caches[0],
        "rotated": attngen.rope.rotate(x, ROPE, positions),
    }
    assert torch.equal(results["q"], results["rotated"])
    with pytest.raises(RuntimeError, match="forward-only"):
        results[result].sum().backward()
