"""torch.compile, which takes the same route through Python on the CPU as on a GPU."""

import pytest
import torch
from tests.support.latent_batches import Batch, Prompts

import attngen
from attngen import mla

ROPE = attngen.rope.plain(16, 16)
SMALL = {"latent_dim": 32, "rope_dim": 16, "page_size": 4}


def step(q, rows, cache, page_table, kv_lens):
    latent, k_pe = rows.split([32, 16], -1)
    mla.append(latent, k_pe, cache, page_table, kv_lens, q_pe=q[..., 32:], k_pe_out=k_pe, rope=ROPE)
    shared = {"scale": 0.2, "rope_dim": 16}
    dense = mla.decode(q, cache, page_table, kv_lens, causal=True, schedule=mla.schedule(kv_lens), **shared)
    return dense, mla.sparse(q, cache, page_table[:, None, :1] * 4, return_softmax="stats", **shared)


def step_arguments(size):
    torch.manual_seed(size)
    batch = Batch(tuple(6 - i % 5 for i in range(size)), **SMALL)
    return (
        batch.normal(size, 1, 7, 48),
        batch.normal(size, 1, 48),
        batch.cache.nan_to_num(0),
        *batch.paged[1:],
    )


def test_one_graph_serves_every_batch_and_writes_in_place():
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, size in enumerate((3, 5, 17)):
        traced, eager = step_arguments(size), step_arguments(size)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(*traced)
        torch.testing.assert_close((found, traced), (step(*eager), eager), rtol=0, atol=0)
        assert not any(map(torch.equal, traced[:3], step_arguments(size)))


@pytest.mark.parametrize("ragged", [False, True])
def test_chunked_prefill_is_one_graph(ragged):
    torch.compiler.reset()
    prompts = Prompts(Batch((9, 2), **SMALL), (3, 3), heads=8, own_dim=16, ragged=ragged)
    compiled = torch.compile(mla.prefill, fullgraph=True, backend="aot_eager")
    assert torch.equal(prompts.run(compiled, budget=4), prompts.run(budget=4))
