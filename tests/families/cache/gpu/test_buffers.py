"""What the buffers kernel's own check leaves: more dtypes, large sizes and graphs."""

import pytest
import torch

from attngen import buffers
from attngen._families.cache.cases.buffers import BufferCase

DTYPES = "bool int8 int16 uint16 int32 uint64 float8_e4m3fn float16 float64 complex64"
PAST_GRID_Y = 70_000


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_any_dtype(device, dtype):
    for operation in buffers.__all__:
        BufferCase(operation, getattr(torch, dtype), target_view="shifted").check(device)


def test_every_pair_of_alignments(device):
    starts = torch.cartesian_prod(torch.arange(16), torch.arange(16), torch.tensor([1, 15, 16, 20, 35, 64]))
    source_offsets, target_offsets, sizes = starts.T
    source = torch.randint(1, 256, (80,), dtype=torch.uint8)
    target = torch.zeros(len(starts), 80, dtype=torch.uint8, device=device)
    ranges = source_offsets, target_offsets + 80 * torch.arange(len(starts)), sizes
    buffers.copy_batch(source.to(device), target, *(each.to(device) for each in ranges))
    within = torch.arange(80) - target_offsets[:, None]
    expected = source[(within + source_offsets[:, None]) % 80] * ((within >= 0) & (within < sizes[:, None]))
    assert torch.equal(target.cpu(), expected)


@pytest.mark.parametrize(
    "operation", ["fill_batch", "gather_batch", "copy_batch", "tile_beams", "scatter_beams"]
)
def test_more_rows_than_a_grid_has(device, operation):
    BufferCase(operation, count=PAST_GRID_Y, row=(3,), variant=1).check(device)


def test_more_fragments_than_a_grid_has(device):
    fragments = torch.randn(PAST_GRID_Y, 1, 2, 3, device=device)
    out = buffers.merge_logits(fragments.unbind(), out=torch.zeros(1, 2, PAST_GRID_Y, 3, device=device))
    assert torch.equal(out, fragments.permute(1, 2, 0, 3))


def test_sizes_and_offsets_past_32_bits(cuda):
    size, width = 2**32 + 2**20, 2**20
    memory = torch.empty(size, dtype=torch.uint8, device=cuda)
    rows, index = memory.view(-1, width), lambda *values: torch.tensor(values, device=cuda)
    row = torch.randint(2, 200, (1, width), dtype=torch.uint8, device=cuda)

    buffers.fill(memory, 1)
    assert all(bool((part == 1).all()) for part in memory.split(2**28))
    buffers.fill_batch(rows, index(len(rows) - 1), 255)
    assert rows[:, 0].tolist() == [1] * (len(rows) - 1) + [255]
    buffers.copy_batch(row, memory, index(0), index(size - width), index(width))
    assert torch.equal(buffers.gather_batch(rows, index(len(rows) - 1)), row)

    long = 2**31 + 5
    buffers.copy_batch(memory, memory, index(size - long), index(0), index(long))
    assert torch.equal(memory[long - width : long], row[0])
    buffers.scatter_beams(memory[None, :long], 1, out=memory[None, long + 1 :])
    assert torch.equal(memory[2 * long + 1 - width : 2 * long + 1], row[0])

    buffers.merge_logits([row[None] + 1], out=rows[None, None], first_step=len(rows) - 1)
    assert torch.equal(rows[-1:], row + 1)
    buffers.tile_beams(row, len(rows), out=rows)
    assert all(bool((part == row).all()) for part in rows.split(256))


def test_a_graph_follows_new_slots_and_sizes(cuda):
    buffer, out = torch.zeros(2, 4, 100, device=cuda)
    slots, value = torch.tensor([0], device=cuda), torch.tensor(1.0, device=cuda)
    offset, size = torch.tensor([[0], [0]], device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffers.fill_batch(buffer, slots, value)
        buffers.copy_batch(buffer, out, offset, offset, size)
    for tensor, new in ((slots, 2), (value, 5), (size, 230)):
        tensor.fill_(new)
    graph.replay()
    assert out.sum(1).tolist() == [0, 0, 150, 0]
