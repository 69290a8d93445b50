"""The calls of a DeepSeek-V4 or MiniMax-M3 layer, each as one graph of torch.compile."""

import pytest
import torch
from tests.support.latent_batches import ints

import attngen
from attngen import indexer, mla
from attngen._core.verifying.twins import Arena
from attngen._families.indexer.cases.key_blocks import ExpandCase, LogitMaximaCase, MaximaCase
from attngen._families.pooling.cases.compress_kv import CompressCase

pytestmark = pytest.mark.usefixtures("cpu_path")


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_compress_kv():
    found, expected = Arena("cpu"), Arena("cpu")
    for function, arena in ((compiled(attngen.compress_kv), found), (attngen.compress_kv, expected)):
        function(**CompressCase(row=(512, 528), has_out=True).steps(arena)[0])
    assert all(torch.equal(memory, expected.memory[name]) for name, memory in found.memory.items())


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (indexer.block_maxima, MaximaCase()),
        (indexer.logit_maxima, LogitMaximaCase()),
        (indexer.expand, ExpandCase()),
    ],
)
def test_key_blocks(function, case):
    arguments = case.arguments(Arena("cpu")) | {"out": None}
    assert torch.equal(compiled(function)(**arguments), function(**arguments))


def test_sparse_over_ranges():
    q, cache = torch.randn(1, 1, 2, 512).bfloat16(), torch.randn(2, 4, 1, 512).bfloat16()
    call = q, cache, mla.Ranges(ints([[1, 0]]), ints([[[2, 7]]]), 5)
    options = {
        "scale": 0.1,
        "rope_dim": 0,
        "inverse_rope": attngen.rope.plain(64, 9),
        "positions": ints([[6]]),
    }
    assert torch.equal(compiled(mla.sparse)(*call, **options), mla.sparse(*call, **options))
