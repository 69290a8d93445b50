"""compute-sanitizer finds no invalid access in a sample of the kernels."""

import json
import random
import sys

import pytest
import torch
from torch.utils._pytree import tree_map

import attngen
from attngen._core.verifying.twins import Arena, mixtures
from attngen._families.attention.cases import merge
from attngen._families.attention.cases.coverage import basic_calls, pattern_calls, wide_calls
from attngen._families.cache.cases import append_kv, move_kv

MOST_SEQUENCES = 8


def sample(kernels):
    """Of each kind of main loop, kernels for 16-bit and quantised caches, for patterns and for size 512."""
    kinds = {}
    for kernel in kernels:
        loop = kernel["family"], kernel["backend"], cases_of(kernel)
        cache = kernel["tiles"].get("uses_tma"), kernel["serves"]["kv_dtype"] == ["same"]
        kinds.setdefault((loop, cache), []).append(kernel)
    chooser = random.Random(0)
    return [chooser.choice(kind) for kind in kinds.values()]


def cases_of(kernel):
    if kernel["tiles"]["dim_qk"] > 256:
        return wide_calls
    return pattern_calls if True in kernel["serves"]["bias"] else basic_calls


@pytest.mark.timeout(300, method="thread")
def test_no_invalid_access(memcheck, built_kernels):
    kernels = sample(built_kernels)
    output = memcheck(__file__, input=json.dumps(kernels), timeout=280)
    assert output.count("finished") == len(kernels), output[-3000:]


def without_margins(value, device):
    """A copy in memory of exactly its size, so that the sanitizer sees any step outside."""
    return value.contiguous().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def run_cases(kernel, device):
    for call in cases_of(kernel)(kernel, "cpu"):
        if call.case.batch <= MOST_SEQUENCES:
            print(call.case, flush=True)
            operation, arguments, options = call.bind()
            arguments, options = tree_map(lambda value: without_margins(value, device), (arguments, options))
            operation(*arguments, **options)
            torch.cuda.synchronize()
    print("finished", kernel["name"], flush=True)


def run_cache_cases(device):
    def run(operation, **arguments):
        operation(**tree_map(lambda value: without_margins(value, device), arguments))

    for mixture in mixtures(append_kv.CHOICES, 14):
        run(attngen.append_kv, **append_kv.AppendCase(**mixture).arguments(Arena("cpu")))
    for mixture in mixtures(move_kv.CHOICES, 4):
        run(attngen.move_kv, **move_kv.MoveCase(**mixture).arguments(Arena("cpu")))
    for mixture in mixtures(move_kv.COMPACT_CHOICES, 5):
        run(attngen.compact_kv, **move_kv.CompactCase(**mixture).arguments(Arena("cpu")))
    for mixture in mixtures(merge.CHOICES, 5):
        outs, softmaxes = merge.MergeCase(**mixture).parts_on("cpu")
        run(attngen.merge, outs=outs, softmaxes=softmaxes)


if __name__ == "__main__":
    run_cache_cases("cuda")
    torch.cuda.synchronize()
    for entry in json.load(sys.stdin):
        run_cases(entry, "cuda")
