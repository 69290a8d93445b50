"""compute-sanitizer finds no invalid access in a sample of the backward kernels."""

import sys

import pytest
import torch
from tests.core.gpu.test_memcheck import without_margins
from torch.utils._pytree import tree_map

import attngen
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.merge import MergeCase

RAGGED = Case(((130, 259), (0, 5), (70, 9), (7, 0)), heads=4, ragged_q=True, ragged_kv=True, padded=True)
SCORES = RAGGED.but(dim=56, token_sinks=True, return_softmax="lse", softcap=5.0, alibi="head", dropout=0.2)
PATTERNS = RAGGED.but(dim=248, sinks=True, mask="bits", key_ranges="spans", bias="fp32", distance_reach=9)
GRADIENTS = ["sinks", "alibi_slopes", "bias", "distance_bias"]


@pytest.mark.timeout(300, method="thread")
def test_no_invalid_access(memcheck, backend):
    assert memcheck(__file__, backend, timeout=280).count("finished") == 4


def on_gpu(values):
    return tree_map(lambda value: without_margins(value, "cuda"), values)


def run(call):
    """As it is, and then with offsets that leave the tensors."""
    operation, *given = call.bind()
    arguments, options = on_gpu(given)
    operation(*arguments, **options)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        options[name][1:3] = torch.tensor([2**31 - 1, -1])
        operation(*arguments, **options)
    torch.cuda.synchronize()
    print("finished", call.case, flush=True)


def run_merge_after_dropout(backend):
    q = torch.randn(1, 131, 2, 40, dtype=torch.bfloat16).cuda().requires_grad_()
    out, lse = attngen.attention(q, q, q, dropout=0.1, return_softmax="lse", backend=backend)
    outs, lses = on_gpu(MergeCase(rows=(1, 131, 2), dim=40, parts=1).parts_on("cpu"))
    attngen.merge([out, outs[0]], [lse, lses[0]])[0].backward(q.detach())
    torch.cuda.synchronize()
    print("finished", flush=True)


if __name__ == "__main__":
    attngen.on_bad_value(lambda error: None)
    for case in (RAGGED, SCORES, PATTERNS):
        run(BackwardCall(case.but(backend=sys.argv[1]), "cpu", GRADIENTS, coarse=True))
    run_merge_after_dropout(sys.argv[1])
