"""The references against plain Python, and the route through torch.compile."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attngen._families.indexer.cases.gapped_gemm import GemmCase
from attngen.indexer import gapped_gemm, topk

scores = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0]) | st.floats(width=32)


@given(
    st.lists(scores, max_size=20), st.integers(1, 22), st.integers(-2, 8), st.integers(-1, 30), st.booleans()
)
def test_topk_is_the_head_of_a_sorted_list(row, k, start, end, compressed):
    keys = enumerate(row, max(start, 0) if compressed else 0)
    ranked = sorted((-score, key) for key, score in keys if start <= key < end and score > -math.inf)
    chosen = sorted(key for _, key in ranked[:k])
    starts, ends, counts = torch.tensor([[start], [end], [-1]], dtype=torch.int32)
    found = topk(torch.tensor([row]), k, starts=starts, ends=ends, compressed=compressed, counts_out=counts)
    assert found.tolist() == [chosen + [-1] * (k - len(chosen))]
    assert counts.item() == len(chosen)


@pytest.mark.parametrize("column_scales", [False, True])
def test_the_product_is_a_sum_over_scaled_blocks(column_scales):
    case = GemmCase(m=2, k=144, splits=(60, 3, 10), heads=2, column_scales=column_scales, small_integers=True)
    operands = case.operands("cpu")
    a, a_scales, b, b_scales = (x.float().tolist() for x in operands.values())

    def entry(i, j):
        scales = b_scales[j if column_scales else j // 128]
        return sum(a[i][c] * a_scales[i][c // 128] * b[j][c] * scales[c // 128] for c in range(case.k))

    columns = [*range(60), *[None] * 3, *range(60, 130), *[None] * 3, *range(130, 140)]
    out = gapped_gemm(**operands, head_splits=case.splits, out=torch.full((2, 146), 7.0))
    assert out.tolist() == [[7 if j is None else entry(i, j) for j in columns] for i in range(2)]


def test_one_compiled_graph_serves_every_size():
    def best_columns(a, a_scales, b, b_scales):
        return topk(gapped_gemm(a, a_scales, b, b_scales, head_splits=(128, 64, 128)), 5)

    torch.compiler.reset()
    compiled = torch.compile(best_columns, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, m in enumerate((3, 9)):
        operands = GemmCase(m=m).operands("cpu")
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert torch.equal(compiled(**operands), best_columns(**operands))
