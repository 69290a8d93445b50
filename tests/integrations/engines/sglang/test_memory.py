"""The memory that the back end holds. These need no engine."""

import pytest
import torch

from attngen.integrations.sglang import memory

CPU, MIB = torch.device("cpu"), 1 << 20


def test_a_buffer_is_reused_and_an_outgrown_one_stays_for_the_graphs_that_have_it():
    buffers = memory.Buffers(CPU)
    address = buffers.take("table", 4, 100).data_ptr()
    assert buffers.take("table", 7, 30).data_ptr() == address
    assert buffers.take("table", 1000, 1000).data_ptr() != address
    assert [old.data_ptr() for old in buffers._outgrown] == [address]


def test_offsets_forget_a_longer_batch():
    buffers = memory.Buffers(CPU)
    buffers.offsets("queries", torch.arange(9))
    assert buffers.offsets("queries", torch.tensor([3, 0, 5])).tolist() == [0, 3, 3, 8]


def needing(size, workspace=None):
    if size < 0 or len(workspace) < size:
        raise ValueError("refused")
    return workspace


def test_the_workspace_grows_for_a_call_that_no_plan_foresaw_and_for_no_other_error(monkeypatch):
    monkeypatch.setattr(memory, "require_kernels", lambda purpose, device, operation, size: size)
    workspace = memory.Workspace(CPU)
    for size in (100, 2 * MIB - 9, 10):
        workspace.plan("a layer", needing, size)
    workspace.allocate()
    assert len(workspace.run(needing, 5)) == 2 * MIB
    workspace.plan("a draft model", needing, 2 * MIB - 1)
    assert not workspace.allocate()
    assert workspace.run(needing, 4 * MIB) is workspace.run(needing, 5)
    with pytest.raises(ValueError, match="refused"):
        workspace.run(needing, -1)
