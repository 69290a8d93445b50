"""What the indexer's logits and cache mean, on the CPU path."""

import math

import pytest
import torch

from attngen import indexer
from attngen._families.indexer.cases import index_cache
from attngen._families.indexer.cases.indexer import PackedCase, PagedCase
from attngen.compat import deep_gemm
from attngen.reference.indexer import dequantize

INF = math.inf
FORMATS = pytest.mark.parametrize("format", ["fp8", "fp4"])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def first_channels(*values):
    return torch.nn.functional.pad(torch.tensor(values), (0, 31)).float()


def worked_example():
    """Head 0 sees the positive keys with weight 1, and head 1 the negative ones with weight -10."""
    q = first_channels([[1.0], [-1.0]], [[1.0], [-1.0]], [[1.0], [-1.0]]).to(torch.float8_e4m3fn)
    k = first_channels([1.0], [-2.0], [3.0], [4.0]).to(torch.float8_e4m3fn), torch.tensor([1, 1, 0.5, 2])
    return q, k, torch.tensor([[1.0, -10.0]] * 3), ints(0, 2, 3), ints(3, 99, 3)


def test_a_worked_example():
    assert indexer.logits(*worked_example()).tolist() == [
        [1, -20, 1.5, -INF],
        [-INF, -INF, 1.5, 8],
        [-INF] * 4,
    ]


def test_compressed_rows_start_at_their_first_key_and_drop_what_does_not_fit():
    assert indexer.logits(*worked_example(), max_keys=2).tolist() == [[1, -20], [1.5, 8], [-INF, -INF]]


def test_without_cleaning_other_columns_are_not_written():
    out = indexer.logits(*worked_example(), clean=False, out=torch.full((3, 4), 7, dtype=torch.bfloat16))
    assert out.tolist() == [[1, -20, 1.5, 7], [7, 7, 1.5, 8], [7] * 4]


def test_fp8_scales_may_be_rounded_up_to_powers_of_two():
    x = first_channels([448.0], [449.0], [0.0], [-3.0])
    values, scales = indexer.quantize(x, power_of_two=True)
    assert scales.tolist() == [1, 2, 2**-22, 2**-7] and values[:, 0].tolist() == [448, 224, 0, -384]


def test_a_new_result_is_always_cleaned():
    assert torch.equal(indexer.logits(*worked_example(), clean=False), indexer.logits(*worked_example()))


def test_a_negative_scale_comes_before_the_relu():
    q, (k, scales), weights, starts, ends = worked_example()
    assert indexer.logits(q, (k, -scales), weights, starts, ends)[0].tolist() == [-10, 2, -15, -INF]
    both = indexer.logits((q, -torch.ones(3, 2)), (k, -scales), weights, starts, ends)
    assert torch.equal(both, indexer.logits(*worked_example()))


def test_autocast_changes_nothing():
    arguments = PackedCase().arguments("cpu")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = indexer.logits(**arguments)
    assert torch.equal(found, indexer.logits(**arguments))


def test_fp8_takes_the_largest_magnitude_to_448():
    values, scales = indexer.quantize(torch.cat([first_channels([-896.0]), torch.zeros(1, 32)]))
    assert values.float()[:, 0].tolist() == [-448, 0]
    assert scales.tolist() == [2, pytest.approx(1e-4 / 448)]


def test_fp4_rounds_ties_towards_zero_and_scales_up_to_a_power_of_two():
    x = torch.zeros(1, 64)
    x[0, :8] = torch.tensor([6, -0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5])
    x[0, 32:34] = torch.tensor([6.1, -1])
    values, scales = indexer.quantize(x, format="fp4")
    assert values[0, :4].tolist() == [0x07, 0xA1, 0x43, 0x6D]
    assert scales.tolist() == [127 | 128 << 8]
    assert dequantize((values, scales))[0, 32:34].tolist() == [6, -1]


@pytest.mark.parametrize(("format", "bound"), [("fp8", 1e-3), ("fp4", 0.02)])
def test_quantised_logits_are_within_deepgemms_bounds_of_exact_ones(format, bound):
    torch.manual_seed(0)
    q, k, weights = torch.randn(16, 64, 128), torch.randn(300, 128), torch.randn(16, 64)
    exact = torch.einsum("ihj,ih->ij", (q @ k.T).relu(), weights)
    pairs = (indexer.quantize(x, format=format) for x in (q, k))
    found = indexer.logits(*pairs, weights, ints(*[0] * 16), ints(*[300] * 16))
    assert 1 - 2 * (found * exact).sum() / (found**2 + exact**2).sum() < bound


@pytest.mark.parametrize(("format", "row_bytes"), [("fp8", 128), ("fp4", 64)])
def test_a_page_holds_its_values_and_then_its_scales(format, row_bytes):
    cache, k = indexer.new_cache(3, 64, 128, format=format), torch.randn(2, 128)
    indexer.append(k, cache, slot_mapping=ints(64 + 5, -1))
    values, scales = indexer.quantize(k[:1], format=format)
    expected = torch.zeros(3, 64 * (row_bytes + 4), dtype=torch.uint8)
    expected[1, 5 * row_bytes :][:row_bytes] = values[0].view(torch.uint8)
    expected[1, 64 * row_bytes + 4 * 5 :][:4] = scales.view(torch.uint8)
    assert torch.equal(cache.flatten(1), expected)


@FORMATS
def test_paged_logits_are_those_of_the_gathered_keys(format):
    torch.manual_seed(0)
    cache, table = indexer.new_cache(6, 16, 64, format=format), ints([4, 0, 2], [5, 1, -1])
    k, kv_lens, offsets = torch.randn(57, 64), ints(40, 17), ints(0, 40, 57)
    indexer.append(k, cache, table, kv_lens, cu_seqlens_q=offsets)
    keys = indexer.gather(cache, table, offsets, 57, format=format)
    assert torch.equal(dequantize(keys), dequantize(indexer.quantize(k, format=format)))

    q, weights = indexer.quantize(torch.randn(2, 2, 8, 64), format=format), torch.randn(2, 2, 8)
    flat_q, ranges = [part.flatten(0, 1) for part in q], (ints(0, 0, 40, 40), ints(39, 40, 56, 57))
    expected = indexer.logits(flat_q, keys, weights.flatten(0, 1), *ranges, max_keys=48)
    torch.testing.assert_close(indexer.paged_logits(q, cache, weights, table, kv_lens), expected)
    torch.testing.assert_close(
        indexer.paged_logits(q, cache, weights, table, ints([39, 40], [16, 17])), expected
    )


@FORMATS
def test_the_kernel_checks_accept_the_reference(format):
    PackedCase(format, "portable", strided=True, ranges="random", clean=False).check("cpu")
    PagedCase(format, "portable", strided=True, lengths="runs", next_n=7, is_stale=True).check("cpu")
    index_cache.CacheCase(format, is_ragged=True).check("cpu")


def test_no_queries_and_no_keys():
    q, k, weights, starts, ends = worked_example()
    assert indexer.logits(q[:0], k, weights[:0], starts[:0], ends[:0]).shape == (0, 4)
    no_keys = k[0][:0], k[1][:0]
    assert indexer.logits(q, no_keys, weights, starts, ends, max_keys=1).tolist() == [[-INF]] * 3
    cache = indexer.new_cache(0, 16, 32)
    assert (indexer.paged_logits(q[None], cache, weights, ints([-1]), ints(0)) == -INF).all()


def test_the_drop_in_pads_rows_as_deepgemm_does():
    arguments = worked_example()
    plain = deep_gemm.fp8_mqa_logits(*arguments)
    assert torch.equal(plain, indexer.logits(*arguments)) and plain.stride() == (512, 1)
    compressed = deep_gemm.fp8_fp4_mqa_logits((arguments[0], None), *arguments[1:], False, 3, torch.bfloat16)
    assert (compressed.shape, compressed.stride(), compressed.dtype) == ((3, 3), (512, 1), torch.bfloat16)
    assert compressed[1, :2].tolist() == [1.5, 8]


def test_the_drop_in_cleans_paged_logits_and_takes_indices():
    q, k, weights, _, _ = worked_example()
    cache, lengths, indices = indexer.new_cache(1, 32, 32), ints([1], [2], [4]), ints(5, 5, 5)
    indexer.append(dequantize(k), cache, slot_mapping=ints(0, 1, 2, 3))
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, 32, 132, indices)
    paging = lengths, ints([0], [0], [0]), metadata, 4
    found = deep_gemm.fp8_paged_mqa_logits(q[:, None], cache, weights, *paging, True, indices)
    assert metadata.shape == (133, 2) and found.stride() == (256, 1)
    expected = torch.tensor([[1, -INF, -INF, -INF], [1, -20, -INF, -INF], [1, -20, 1.5, 8]])
    torch.testing.assert_close(found, expected)
    for eighth in (indices, None):  # where later releases have `indices`
        uncleaned = deep_gemm.fp8_fp4_paged_mqa_logits((q[:, None], None), cache, weights, *paging, eighth)
        assert torch.equal(uncleaned[2], found[2])


@pytest.mark.parametrize("width", [3, 4, 300])
def test_the_drop_in_takes_a_width_in_the_place_of_clean_logits(width):
    q, *arguments = worked_example()
    found = deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, width)
    assert found.shape == (3, width) and found[1, :2].tolist() == [1.5, 8]
    cleaned = deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, clean_logits=1)
    assert torch.equal(cleaned, indexer.logits(q, *arguments))
    with pytest.raises(TypeError, match="clean_logits"):
        deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, 1, width)


def test_the_drop_in_refuses_a_width_that_would_drop_keys():
    q, *arguments = worked_example()
    with pytest.raises(ValueError, match="max_keys is 2"):
        deep_gemm.fp8_fp4_mqa_logits((q, None), *arguments, 2)


def decode_step(q, k, weights, cache, table, kv_lens):
    indexer.append(k, cache, table, kv_lens)
    return indexer.paged_logits(indexer.quantize(q), cache, weights, table, kv_lens)


def test_one_compiled_step_serves_every_batch_and_updates_the_cache_in_place():
    torch.compiler.reset()
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, batch in enumerate((3, 5)):
        tokens = torch.randn(batch, 2, 8, 32), torch.randn(batch, 2, 32), torch.randn(batch, 2, 8)
        paging = ints(*range(batch)).view(batch, 1), ints(*range(4, 4 + batch))
        traced, eager = indexer.new_cache(9, 16, 32), indexer.new_cache(9, 16, 32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(*tokens, traced, *paging)
        assert torch.equal(found, decode_step(*tokens, eager, *paging))
        assert traced.any() and torch.equal(traced, eager)
