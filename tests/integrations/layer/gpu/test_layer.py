"""AttentionLayer on the kernels."""

import gc

import pytest
import torch
from tests.integrations.layer.layer_cases import CASES
from tests.integrations.layer.layer_oracle import Sequences, assert_right, heads_layer, latent_layer
from tests.integrations.layer.sharing_cases import Group, noted_calls

import attngen


@pytest.mark.parametrize("name", CASES)
def test_case(device, name):
    CASES[name](device)


@pytest.mark.timed
def test_a_secondary_pool_takes_no_memory_of_the_card_and_is_unmapped_with_its_last_view(cuda, monkeypatch):
    calls, call = [], attngen._layer.host_pages._call

    def record(function, *arguments):
        call(function, *arguments)
        calls.append(function)

    monkeypatch.setattr(attngen._layer.host_pages, "_call", record)
    pool = heads_layer(cuda).new_pool(3, 64, secondary_pages=2048, device=cuda)
    keys = pool.caches(0)[0][0]

    def seconds_to_read(tensor):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        tensor.sum()
        start.record()
        tensor.sum()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    # No link to the host is as fast as this, which a card's own memory exceeds.
    assert pool.data.nbytes / seconds_to_read(pool.data) < 450e9
    del pool
    gc.collect()
    assert keys.fill_(2).float().mean() == 2 and "cuMemUnmap" not in calls
    del keys
    gc.collect()
    assert calls.count("cuMemUnmap") == calls.count("cuMemRelease") == 2 and calls[-1] == "cuMemAddressFree"


def test_explain_names_a_step_s_kernels_and_writes_nothing(cuda):
    sequences = Sequences(layer := heads_layer(cuda), cuda)
    keep = torch.zeros(1, 1, 1, dtype=torch.int32, device=cuda)
    kernels = attngen.explain(layer, *sequences.extend({0: 190}, [1]), sequences.pool, keep=keep)
    assert [name.split("_sm")[0] for name in (kernels[0], kernels[-1])] == ["append_kv", "move_kv"]
    assert sequences.pool.data.isnan().all()


def test_a_graph_of_a_batch_from_lengths_follows_a_growing_prefix(cuda):
    sequences = Sequences(layer := latent_layer(cuda), cuda)
    qkv, batch = sequences.extend({0: 20})
    layer(qkv, batch, sequences.pool)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(qkv, batch, sequences.pool)
    new, following = sequences.extend({0: 20})
    qkv.copy_(new)
    batch.kv_lens.copy_(following.kv_lens)
    graph.replay()
    assert_right(out, sequences.expected)


@pytest.mark.parametrize("make", [heads_layer, latent_layer])
def test_a_graph_finds_the_shared_prefixes_of_each_replay(cuda, make):
    group = Group(make, cuda, count=48, prefix=1024)  # enough for the library to share them
    batch = group.batch()
    lengths = batch.kv_lens.clone()
    batch.kv_lens.zero_()
    group.step(batch)
    with noted_calls() as calls, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = group.step(batch)
    assert calls == ["find", "shared", "shared"]
    batch.kv_lens.copy_(lengths)
    graph.replay()
    assert (batch._shared_prefixes[:, 1] == 1024).all()
    group.assert_right(outs)


def test_a_compiled_step_shares_prefixes(cuda):
    group = Group(heads_layer, cuda, count=48, prefix=1024)
    batch = group.batch()
    group.assert_right(torch.compile(group.step, fullgraph=True, backend="aot_eager")(batch))
    assert (batch._groups[1][:, 1] == 1024).all()
