"""The buffer operations on the CPU path, and the library's checks of them."""

import pytest
import torch
from torch import tensor, zeros

import attngen
from attngen import buffers
from attngen._core.verifying.twins import Arena
from attngen._families.cache.cases.buffers import BufferCase

SLOTS = tensor([2, -1, 0])


def test_fill():
    buffer = zeros(2, 3, dtype=torch.int64)
    buffers.fill(buffer[:, 1:], 2**62 + 1)
    assert buffer.tolist() == [[0, 2**62 + 1, 2**62 + 1]] * 2


def test_fill_batch():
    buffer = zeros(3, 2)
    buffers.fill_batch(buffer, SLOTS, tensor([5.0, 6.0, 7.0]))
    assert buffer.tolist() == [[7, 7], [0, 0], [5, 5]]


def test_gather_moves_whole_rows():
    out = buffers.gather_batch(torch.arange(6).view(3, 2), SLOTS, out=torch.full((3, 2), 9))
    assert out.tolist() == [[4, 5], [9, 9], [0, 1]]


def test_copy_batch_within_one_tensor():
    buffer = torch.arange(8)
    buffers.copy_batch(buffer, buffer, tensor([0, 1, 8]), tensor([6, 3, 0]), tensor([2, 2, 0]))
    assert buffer.tolist() == [0, 1, 2, 1, 2, 5, 0, 1]


def test_tile_and_scatter():
    rows = tensor([[1, 2], [3, 4]])
    assert buffers.tile_beams(rows, 2).tolist() == [[1, 2], [1, 2], [3, 4], [3, 4]]
    out = buffers.scatter_beams(rows, 2, out=torch.full((4, 3), 9))
    assert out.tolist() == [[1, 2, 9], [9, 9, 9], [3, 4, 9], [9, 9, 9]]


def test_merge_logits():
    fragments = [tensor([[[1.0], [2.0]]]), tensor([[[3.0], [4.0]]])]
    out = buffers.merge_logits(fragments, out=zeros(2, 2, 3, 1), first_slot=1, first_step=1)
    assert out[..., 0].tolist() == [[[0, 0, 0], [0, 0, 0]], [[0, 1, 3], [0, 2, 4]]]


def changed(operation, **changes):
    return getattr(buffers, operation), BufferCase(operation).arguments(Arena("cpu")) | changes


@pytest.mark.parametrize(
    ("operation", "changes", "message"),
    [
        ("fill", {"buffer": zeros(1).expand(3)}, "buffer is written"),
        ("fill", {"buffer": zeros(1, dtype=torch.int8), "value": 300}, "value must fit"),
        ("fill", {"value": tensor(1)}, "value must be torch.float32"),
        ("fill", {"value": zeros(2)}, "value.* shape"),
        ("fill_batch", {"slots": zeros(5)}, "slots .*int32 or "),
        ("fill_batch", {"values": zeros(4)}, "values .*shape"),
        ("fill_batch", {"buffer": zeros(())}, "buffer must have"),
        ("gather_batch", {"out": zeros(5, 36)}, "out .*shape"),
        ("gather_batch", {"slots": zeros(5, 1, dtype=torch.int32)}, "slots .*shape"),
        ("copy_batch", {"target": zeros(999, dtype=torch.int32)}, "target must be torch.float32"),
        ("copy_batch", {"target": zeros(999)[::2]}, "target must be contiguous"),
        ("copy_batch", {"source_offsets": SLOTS}, "source_offsets .*shape"),
        ("tile_beams", {"beams": 0}, "beams must be at least 1"),
        ("tile_beams", {"beams": 2}, "out must have 2 rows for each of 5"),
        ("scatter_beams", {"out": zeros(5, 36)}, "at least 37 elements"),
        ("scatter_beams", {"out": zeros(5, 80)[:, ::2]}, "contiguous rows"),
        ("merge_logits", {"first_step": 3}, "first_step must leave room"),
        ("merge_logits", {"first_slot": 3}, "first_slot must leave room"),
        ("merge_logits", {"first_slot": -1}, "first_slot must leave room"),
        ("merge_logits", {"fragments": [zeros(1, 2, 37), zeros(1, 2, 36)]}, "each of fragments .*shape"),
    ],
)
def test_the_library_and_the_cpu_path_refuse_alike(library_dir, operation, changes, message):
    function, arguments = changed(operation, **changes)
    with pytest.raises(ValueError, match=message):
        function(**arguments)
    with pytest.raises(ValueError, match=message):
        attngen.explain(function, sm=90, **arguments)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([[0], [5], [4]], r"target_offsets \+ sizes must be in"),
        ([[-1], [0], [1]], "source_offsets must be in"),
        ([[0], [0], [-1]], "sizes must be in"),
        ([[0, 0], [1, 3], [3, 1]], "do not overlap"),
    ],
)
def test_bad_ranges(ranges, message):
    with pytest.raises(ValueError, match=message):
        buffers.copy_batch(zeros(8), zeros(8), *tensor(ranges))


def test_a_slot_past_the_end():
    with pytest.raises(ValueError, match=r"must be in \[0, 2\), got 2"):
        buffers.gather_batch(zeros(2, 3), SLOTS)


@pytest.mark.parametrize("operation", buffers.__all__)
@pytest.mark.parametrize("empty", [{"count": 0}, {"row": (0,)}], ids=str)
def test_empty_inputs_launch_only_to_check_ranges(library_dir, operation, empty):
    arguments = BufferCase(operation, **empty).arguments(Arena("cpu"))
    checks_ranges = operation == "copy_batch" and len(arguments["sizes"]) > 0
    assert len(attngen.explain(getattr(buffers, operation), sm=90, **arguments)) == checks_ranges


def test_the_library_takes_sizes_past_32_bits(library_dir):
    rows = torch.empty(1, 2**33, dtype=torch.bool, device="meta")
    assert attngen.explain(buffers.tile_beams, rows, 3, sm=90) == ["buffers_sm90_portable"]


def test_one_compiled_graph():
    def step(buffer, slots, out):
        buffers.fill(buffer, 0.5)
        buffers.fill_batch(buffer, slots[:1], 2)
        tiled = buffers.tile_beams(buffers.gather_batch(buffer, slots), 2)
        buffers.copy_batch(tiled, buffer, slots, slots, slots * 0 + 1)
        return buffers.merge_logits([tiled.view(2, 2, 3)], out=out, first_step=1)

    eager, compiled = ([zeros(4, 3), tensor([3, 1]), zeros(2, 2, 2, 3)] for _ in range(2))
    step(*eager)
    torch.compile(step, fullgraph=True, backend="aot_eager")(*compiled)
    assert all(map(torch.equal, eager, compiled))


def test_a_compiled_graph_may_merge_no_fragments():
    merge = torch.compile(lambda out: buffers.merge_logits([], out=out), fullgraph=True, backend="aot_eager")
    assert not merge(zeros(2, 2, 2, 3)).any()
