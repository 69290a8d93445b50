"""Inductor, on the CPU path: however a cache is stored, operations get the cache itself and no copy."""

import pytest
import torch
from tests.support import compiled_step

import attngen
from attngen._core.old_operation import Operation

# A pool's shape, and how K and V are taken from it.
POOLS = {
    "layers": ((3, 2, 20, 16, 2, 32), lambda pool: (pool[1, 0], pool[1, 1])),
    "pages of both": ((20, 2, 16, 2, 32), lambda pool: pool.unbind(1)),
    "halves of a head": ((20, 2, 16, 64), lambda pool: pool.transpose(1, 2).split(32, -1)),
}


def step(q, k, table, lengths, prefixes, accepted, caches):
    before = caches[1][:2].float()
    attngen.append_kv(k, k, *caches, table, lengths)
    between = caches[1][:2].float()
    out = attngen.paged_attention(q, *caches, table, lengths, causal=True)
    attngen.move_kv(caches, table, prefixes, accepted)
    return out, before, between, caches[1][:2].float()


def arguments(batch, shape):
    torch.manual_seed(batch)
    q, k = torch.randn(batch, 2, 4, 32).bfloat16(), torch.randn(batch, 2, 2, 32).bfloat16()
    numbers, accepted = torch.arange(batch).int(), torch.tensor([[1, 0]] * batch).int()
    pool = torch.randn(4, *shape).bfloat16()[batch % 4]  # starts inside its storage
    return q, k, numbers.clone()[:, None], numbers + 2, numbers, accepted, pool


@pytest.mark.parametrize(
    ("form", "inside", "mode"),
    [
        *((form, True, torch.no_grad) for form in POOLS),
        ("layers", True, torch.inference_mode),
        ("layers", False, torch.no_grad),
    ],
)
def test_views_are_written_in_place_and_in_order(form, inside, mode, monkeypatch):
    shape, take = POOLS[form]
    function = (lambda *values: step(*values[:-1], take(values[-1]))) if inside else step
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    storages, first_tensor = set(), Operation._first_tensor

    def spy(operation, given):
        for cache in getattr(given, "caches", []):
            storages.add(cache.untyped_storage().data_ptr())
        for name in {"k_cache", "v_cache"} & set(given._fields):
            storages.add(getattr(given, name).untyped_storage().data_ptr())
        return first_tensor(operation, given)

    monkeypatch.setattr(Operation, "_first_tensor", spy)
    for index, batch in enumerate((7, 5, 6)):
        (*given, pool), (*_, twin) = arguments(batch, shape), arguments(batch, shape)
        storages.clear()
        with mode(), compiled_step.compiling_only_if(index == 0):
            found = compiled(*given, pool if inside else take(pool))
        assert storages == {pool.untyped_storage().data_ptr()}
        torch.testing.assert_close(
            (found, pool._base), (step(*given, take(twin)), twin._base), rtol=0, atol=0
        )


def test_one_graph_of_every_operation_serves_every_size():
    torch.compiler.reset()
    compiled_step.check_one_graph(torch.compile(compiled_step.step, fullgraph=True, dynamic=True), "cpu")


def test_queries_made_in_the_graph_are_rotated_where_strides_are_padded():
    def project(x, weight, k_cache, v_cache, slots, rope):
        q, k, v = (x @ weight).relu().unflatten(-1, (-1, 72)).split([13, 2, 2], 1)
        attngen.append_kv(k, v, k_cache, v_cache, slot_mapping=slots, q=q, rope=rope, positions=slots)
        return q.float()

    x, weight = torch.eye(5).bfloat16(), torch.randn(5, 17 * 72).bfloat16()
    given = x, weight, *torch.zeros(2, 1, 16, 2, 72).bfloat16(), torch.arange(5), attngen.rope.plain(32, 8)
    torch.compiler.reset()
    compiled = torch.compile(project, fullgraph=True, options={"disable_padding_cpu": False})  # as on a GPU
    assert compiled(*given).equal(project(*given))
