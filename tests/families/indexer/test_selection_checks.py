"""What the library and the CPU path refuse. The library answers through `explain`, which needs no GPU."""

import json
from functools import partial

import pytest
import torch

import attngen
from attngen.indexer import gapped_gemm, topk

ints, floats = partial(torch.zeros, dtype=torch.int32), torch.zeros
fp8s = partial(torch.zeros, dtype=torch.float8_e4m3fn)

GOOD = {
    topk: {"scores": floats(6, 100), "k": 8},
    gapped_gemm: {
        "a": fp8s(5, 256),
        "a_scales": floats(5, 2),
        "b": fp8s(192, 256),
        "b_scales": floats(2, 2),
        "head_splits": (64, 8, 32),
    },
}
PAGED = {"page_table": ints(3, 7), "page_size": 16}

FAULTS = [
    (topk, "scores", {"scores": floats(100)}),
    (topk, "scores", {"scores": ints(6, 100)}),
    (topk, "k must", {"k": 0}),
    (topk, "k must", {"k": 2**31}),
    (topk, "starts", {"starts": ints(5)}),
    (topk, "ends", {"ends": ints(6).long()}),
    (topk, "out", {"out": ints(6, 9)}),
    (topk, "out", {"out": ints(6, 8).long()}),
    (topk, "counts_out", {"counts_out": ints(6, 1)}),
    (topk, "page_size", {"page_size": 16}),
    (topk, "page_size", PAGED | {"page_size": None}),
    (topk, "page_size", PAGED | {"page_size": -1}),
    (topk, "page_table", PAGED | {"page_table": ints(4, 7)}),
    (topk, "page_table", PAGED | {"page_table": ints(3, 7).long()}),
    (topk, "sequences", {"sequences": ints(6)}),
    (topk, "sequences", PAGED | {"sequences": ints(3)}),
    (topk, "relative", PAGED | {"relative": True}),
    (topk, "overlap itself", {"out": ints(8).expand(6, 8)}),
    (gapped_gemm, "^a ", {"a": floats(5, 256)}),
    (gapped_gemm, "^a ", {"a": fp8s(256)}),
    (gapped_gemm, "^a ", {"a": fp8s(5, 250), "b": fp8s(192, 250)}),
    (gapped_gemm, "^b ", {"b": fp8s(192, 128)}),
    (gapped_gemm, "a_scales", {"a_scales": floats(5, 1)}),
    (gapped_gemm, "b_scales", {"b_scales": floats(1, 2)}),
    (gapped_gemm, "b_scales", {"b_scales": ints(2, 2)}),
    (gapped_gemm, "head_splits", {"head_splits": (64, 8, 64)}),
    (gapped_gemm, "head_splits", {"head_splits": (64, -8, 32)}),
    (gapped_gemm, "head_splits", {"head_splits": (0, 8, 0)}),
    (gapped_gemm, "head_splits", {"head_splits": (64, 32)}),
    (gapped_gemm, "out", {"out": floats(5, 192)}),
    (gapped_gemm, "out", {"out": floats(5, 208).half()}),
]
LAYOUT_FAULTS = [
    (topk, "scores", {"scores": floats(100, 6).T}),
    (gapped_gemm, "^a ", {"a": fp8s(5, 264)[:, 8:]}),
    (gapped_gemm, "^a ", {"a": fp8s(256).expand(5, 256)}),
    (gapped_gemm, "^b ", {"b": fp8s(256, 192).T}),
    (gapped_gemm, "out", {"out": floats(208, 5).T}),
]


@pytest.mark.parametrize(("operation", "name", "changes"), FAULTS)
def test_the_cpu_path_refuses(operation, name, changes):
    with pytest.raises(ValueError, match=name):
        operation(**GOOD[operation] | changes)


@pytest.mark.parametrize(("operation", "name", "changes"), FAULTS + LAYOUT_FAULTS)
def test_the_library_refuses(library_dir, operation, name, changes):
    with pytest.raises(ValueError, match=name):
        attngen.explain(operation, sm=90, **GOOD[operation] | changes)


@pytest.mark.parametrize(
    ("operation", "changes"),
    [(topk, {"k": 8.0}), (topk, {"k": True}), (topk, {"ends": [1] * 6}), (gapped_gemm, {"head_splits": 96})],
)
def test_wrong_types_are_named(operation, changes):
    with pytest.raises(TypeError, match=next(iter(changes))):
        operation(**GOOD[operation] | changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sequences", PAGED | {"sequences": ints(6) + 3}),
        ("page_table", PAGED | {"page_table": ints(3, 7) - 1}),
        ("page_table", PAGED | {"page_size": 1}),
    ],
)
def test_the_cpu_path_refuses_bad_values(name, changes):
    with pytest.raises(ValueError, match=name):
        topk(**GOOD[topk] | changes)


@pytest.mark.parametrize("sm", [90, 100])
def test_each_sm_gets_its_kernel(library_dir, sm):
    if sm not in json.loads((library_dir / "manifest.json").read_text())["sms"]:
        pytest.skip(f"the library is not for SM {sm}")
    product = "gapped_gemm_sm90_hopper" if sm == 90 else "gapped_gemm_sm100_portable"
    assert attngen.explain(topk, sm=sm, **GOOD[topk]) == [f"topk_sm{sm}_portable"]
    assert attngen.explain(gapped_gemm, sm=sm, **GOOD[gapped_gemm]) == [product]


def test_topk_needs_no_workspace_and_no_launch_for_no_rows(library_dir):
    assert attngen.explain(topk, floats(0, 9), 3, sm=90) == []
    assert attngen.workspace_size(topk, floats(2, 2**20), 2048, sm=90) == 0
