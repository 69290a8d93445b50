"""Selection and gathering into memory that the caller holds."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attngen
from attngen import indexer

PAGE, HEADS, TOP = 16, 16, 8


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def memory(size):
    return torch.full((size,), 255, dtype=torch.uint8)


def filled_cache():
    torch.manual_seed(0)
    cache = torch.zeros(8, PAGE, 1, 132, dtype=torch.uint8)
    indexer.append(torch.randn(8 * PAGE, 128), cache, slot_mapping=torch.arange(8 * PAGE))
    return cache, torch.randperm(8).int().view(4, 2)


def queries(*rows):
    return torch.randn(*rows, HEADS, 128).to(torch.float8_e4m3fn), torch.rand(*rows, HEADS)


def packed_call():
    cache, table = filled_cache()
    keys, (q, weights) = indexer.gather(cache, table[:2], ints(0, 30, 50), 50), queries(4)
    return indexer.select, (q, keys, weights, ints(0, 0, 30, 30), ints(29, 30, 49, 99), TOP), {"max_keys": 30}


def paged_call():
    (cache, table), (q, weights) = filled_cache(), queries(4, 2)
    return indexer.paged_select, (q, cache, weights, table, ints(32, 0, 9, 20), TOP), {"slots": True}


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.makers = []

    def __torch_dispatch__(self, operator, types, args=(), keywords=None):
        if any(result.alias_info is None for result in operator._schema.returns):
            self.makers.append(operator)
        return operator(*args, **keywords or {})


calls = pytest.mark.parametrize("call", [packed_call, paged_call])


@calls
@pytest.mark.parametrize("size", [1 << 16, 1536])
def test_a_workspace_does_not_change_the_choice(call, size):
    select, args, options = call()
    assert select(*args, workspace=memory(size), **options).equal(select(*args, **options))


@calls
def test_with_a_workspace_and_an_output_nothing_is_allocated(library_dir, call):
    select, args, options = call()
    held, seen = {"workspace": memory(1 << 16), "out": select(*args, **options)}, NewTensors()

    def watched(*args, **options):
        with seen:
            select(*args, **options)

    attngen.explain(watched, *args, sm=90, **options, **held)
    assert not seen.makers


@calls
@pytest.mark.parametrize("workspace", [memory(300), memory(1 << 16)[::2], memory(1 << 16)[4:], ints(1, 2)])
def test_an_unfit_workspace_is_refused(call, workspace):
    select, args, options = call()
    with pytest.raises(ValueError, match="workspace"):
        select(*args, workspace=workspace, **options)


def test_a_workspace_that_holds_the_result_is_refused():
    (select, args, options), workspace = packed_call(), memory(1 << 16)
    with pytest.raises(ValueError, match="workspace"):
        select(*args, workspace=workspace, out=workspace[-128:].view(torch.int32).view(4, TOP), **options)


def test_gather_writes_to_out():
    args = *filled_cache(), ints(0, 30, 30, 41, 50), 50
    expected = indexer.gather(*args)
    out = tuple(map(torch.empty_like, expected))
    indexer.gather(*args, out=out)
    assert all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(out, expected, strict=True))
    with pytest.raises(ValueError, match="out must be"):
        indexer.gather(*args[:-1], 49, out=out)
