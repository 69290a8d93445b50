import math

import pytest
import torch

from attngen._families.indexer.cases.gapped_gemm import GemmCase
from attngen.compat.deep_gemm import fp8_gemm_nt_skip_head_mid
from attngen.indexer import gapped_gemm

FP8 = torch.float8_e4m3fn
SPLITS = (128, 64, 128)


@pytest.mark.parametrize(
    "sizes",
    [
        {"m": 4096, "heads": 32},
        {"m": 30_000, "heads": 1, "k": 384},
        {"m": 30_000, "heads": 1, "k": 896, "column_scales": True},
        {"m": 30_000, "heads": 1, "k": 896},
        {"m": 2100, "heads": 41, "k": 1168, "splits": (64, 8, 128)},
    ],
    ids=["long walks", "many walks", "many walks that stream a", "pairs", "pairs past both edges"],
)
def test_large_products_are_exact_on_small_integers(cuda, backend, sizes):
    GemmCase(**sizes, small_integers=True).check(cuda, backend)


def test_every_finite_code_is_read_exactly(device, backend):
    codes = torch.tensor([c for c in range(256) if c % 128 != 127], dtype=torch.uint8, device=device)
    a = torch.zeros(254, 16, dtype=torch.uint8, device=device)
    a[:, 5] = codes
    a, scales = a.view(FP8), torch.ones(254, 1, device=device)
    out = gapped_gemm(a, scales, a, scales[:2], out=torch.empty(254, 254, device=device), backend=backend)
    assert torch.equal(out, a.float()[:, 5].outer(a.float()[:, 5]))


def test_nan_reaches_its_row_and_column_only(device, backend):
    operands = GemmCase(m=9, heads=1).operands(device)
    operands["a"][4, 300] = operands["b"][200, 7] = math.nan
    expected = torch.zeros(9, 256, dtype=torch.bool, device=device)
    expected[4] = expected[:, 200] = True
    assert torch.equal(gapped_gemm(**operands, backend=backend).isnan(), expected)


def test_any_view_of_out_gets_the_same_bits(device, backend):
    operands = GemmCase(m=70, heads=2).operands(device) | {"head_splits": SPLITS, "backend": backend}
    expected = gapped_gemm(**operands)
    assert not expected.view(70, 2, 320)[..., 128:192].any()
    for offset, pitch in ((1, 641), (2, 644), (8, 656)):
        memory = torch.zeros(70, pitch, dtype=torch.bfloat16, device=device)
        assert torch.equal(gapped_gemm(**operands, out=memory[:, offset : offset + 640]), expected)


def test_out_may_not_overlap_an_operand(device):
    memory = torch.ones(16, 16, device=device)
    a, scales = torch.zeros(16, 16, device=device).to(FP8), memory[:, :1]
    with pytest.raises(ValueError, match="out is written, so it must not overlap a_scales"):
        gapped_gemm(a, scales, a, scales.clone(), out=memory)
    assert (memory == 1).all()


def test_no_rows(device, backend):
    a, a_scales, b, b_scales = GemmCase().operands(device).values()
    assert gapped_gemm(a[:0], a_scales[:0], b, b_scales, head_splits=SPLITS, backend=backend).shape == (
        0,
        960,
    )


def test_a_graph_repeats_its_bits(cuda, backend):
    operands = GemmCase(m=2000, heads=40).operands(cuda) | {"head_splits": SPLITS, "backend": backend}
    expected = gapped_gemm(**operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gapped_gemm(**operands)
    for _ in range(20):
        graph.replay()
        assert torch.equal(found, expected)


def test_the_drop_in_takes_packed_exponents_and_transposed_operands(device):
    a, _, b, _ = GemmCase(m=32, k=640, heads=1).operands(device).values()
    exponents = [torch.randint(120, 135, (len(x), 8), dtype=torch.uint8, device=device) for x in (a, b)]
    a_scales, b_scales = ((x[:, :5] - 127.0).exp2() for x in exponents)
    a_packed, b_packed = (x.view(torch.int32).T.contiguous().T for x in exponents)
    d = torch.zeros(32, 320, dtype=torch.bfloat16, device=device)
    fp8_gemm_nt_skip_head_mid((a.T.contiguous().T, a_packed), (b, b_packed), d, SPLITS)
    assert torch.equal(d, gapped_gemm(a, a_scales, b, b_scales, head_splits=SPLITS))
    for recipe in ((1, 128, 128), (1, 1, 32)):
        with pytest.raises(ValueError, match="recipe"):
            fp8_gemm_nt_skip_head_mid((a, a_scales), (b, b_scales), d, SPLITS, recipe)


@pytest.mark.timeout(300, method="thread")
def test_the_drop_in_agrees_with_deep_gemm(cuda):
    deep_gemm = pytest.importorskip("deep_gemm")
    a, a_scales, b, b_scales = (x.contiguous() for x in GemmCase(heads=32).operands(cuda).values())
    a_scales, b_scales = (x.log2().round().exp2() for x in (a_scales, b_scales))  # as it needs on SM100
    ours, theirs = torch.full((2, 128, 32 * 320), 7, dtype=torch.bfloat16, device=cuda)
    fp8_gemm_nt_skip_head_mid((a, a_scales), (b, b_scales), ours, SPLITS, (1, 128, 128))
    deep_gemm.fp8_gemm_nt_skip_head_mid((a, a_scales), (b, b_scales), theirs, SPLITS, (1, 128, 128))
    assert (ours.float() - theirs.float()).norm() < 1e-3 * theirs.float().norm()
