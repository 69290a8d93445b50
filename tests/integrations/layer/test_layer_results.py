"""AttentionLayer on the CPU path."""

from dataclasses import replace

import pytest
import torch
from tests.integrations.layer.layer_cases import CASES, LAYERS
from tests.integrations.layer.layer_oracle import Sequences, assert_right, heads_layer, ints

import attngen

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    CASES[name](CPU)


@pytest.mark.parametrize("make", LAYERS.values())
def test_an_empty_batch_gives_empty_results(make):
    sequences = Sequences(layer := make(CPU), CPU)
    batch = attngen.Batch.from_lengths(sequences.page_table[:0], [])
    out, lse = layer(sequences.random_rows(0), batch, sequences.pool, return_softmax="lse")
    assert out.shape[:2] == lse.shape == (0, 6)


@pytest.mark.parametrize("make", LAYERS.values())
def test_inputs_that_require_grad_run_and_backward_raises(make):
    sequences = Sequences(layer := make(CPU), CPU)
    qkv, batch = sequences.extend({0: 5}, [1])
    out = layer(qkv.requires_grad_(), batch, sequences.pool)
    assert_right(out.detach(), sequences.expected)
    assert not sequences.pool.data.requires_grad
    with pytest.raises(RuntimeError, match="forward-only"):
        out.sum().backward()


@pytest.mark.parametrize("make", LAYERS.values())
def test_a_step_compiles_as_one_graph(make):
    sequences = Sequences(layer := make(CPU), CPU)
    sequences.step({0: 5, 1: 20})
    compiled = torch.compile(lambda *step: layer(*step, sequences.pool), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_right(compiled(*sequences.extend({}, [0, 1])), sequences.expected)


def test_a_bias_is_shared_between_the_phases_by_sequence():
    sequences = Sequences(layer := heads_layer(CPU), CPU)
    sequences.step({0: 7})
    qkv, batch = sequences.extend({1: 3}, [0])
    bias = torch.full((2, 1, 1, 8), -torch.inf)
    bias[0, ..., 0] = bias[1, ..., 5] = 0
    out = layer(qkv, batch, sequences.pool, bias=bias)
    values = [sequences.rows[b][j, -128:].view(2, 64) for b, j in ((1, 0), (1, 0), (1, 0), (0, 5))]
    assert torch.equal(out, torch.stack(values).repeat_interleave(3, 1))


def test_block_offsets_name_the_blocks_that_tensorrt_llm_means():
    layer = heads_layer(CPU, index=1)
    pool = layer.new_pool(5, 4, layers=3, secondary_pages=2)
    pool.data.normal_()
    keys = ints([[4 * 6, 0, 1 * 6 - 2**31, 0 - 2**31]], CPU)
    table = pool.page_table(torch.stack([keys, keys + 1], 1))
    assert table.dtype == torch.int32 and table.tolist() == [[4, 0, 6, 5]]
    secondary_blocks = pool.data[5:].view(-1, 2, 4, 64)
    values = pool.caches(1)[0][1]
    assert torch.equal(values[table[0, 2]].transpose(0, 1), secondary_blocks[1 * 2 + 1 * 6 + 1])


def test_move_kv_takes_all_layers_of_a_pool():
    first = heads_layer(CPU, kv_dtype=torch.uint8, rope=None)
    pool = first.new_pool(48, 16, layers=2)
    layers = [Sequences(replace(first, index=index), CPU, pool=pool) for index in (0, 1)]
    for sequences in layers:
        sequences.step({0: 20})
    attngen.move_kv(pool.caches(), layers[0].page_table[:1], ints([15], CPU), ints([[1, 4]], CPU))
    for sequences in layers:
        sequences.rows[0] = sequences.rows[0][[*range(15), 16, 19]]
        sequences.step({}, [0])
