// Checks and launches the gapped matrix product.
#include <algorithm>

#include "generated/arguments/gapped_gemm.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/gapped_gemm/hopper_params.h"

namespace attngen::gapped_gemm {
namespace {

constexpr int kLargestSize = 1 << 28;  // so that sums of sizes fit an int

Operand check_operand(const Tensor& values, const Tensor& scales, int scale_rows, const char* scale_axes) {
  require(std::max(values.size(0), values.size(1)) <= kLargestSize, values.name(),
          " must have sizes of at most 2^28, got ", values.shape(), kLimit);
  require(values.size(0) < 2 || values.stride(0) >= values.size(1), values.name(),
          " must have rows that do not overlap, got a row stride of ", values.stride(0), kLimit);
  scales.require_shape({scale_rows, (values.size(1) - 1) / kBlock + 1}, scale_axes);
  return {values.data(),        values.byte_stride(0), values.size(0),
          scales.data<float>(), scales.stride(0),      scales.stride(1)};
}

Heads check_heads(const declared::GappedGemm& in) {
  const int64_t most = std::max({in.left, in.gap, in.right});
  if (most == 0) return {Divisor::of(1), 0, 0};
  require(most <= kLargestSize, "head_splits must be sizes of at most 2^28, got ", most, kLimit);
  const int width = int(in.left + in.right), columns = in.size.n;
  require(width > 0, "head_splits must be sizes with left + right above 0, got (0, ", in.gap, ", 0)");
  require(columns % width == 0, "head_splits must have a left + right that divides the ", columns,
          " rows of b, got ", width);
  return {Divisor::of(width), int(in.right), int(in.gap)};
}

bool is_aligned(const Problem& problem, int columns) {
  const int element = problem.is_float32 ? 4 : 2;
  const uint64_t steps = uintptr_t(problem.out) | problem.out_row_bytes |
                         int64_t{problem.heads.gap} * element | int64_t{problem.out_columns} * element;
  return steps % (columns * element) == 0;
}

Problem check(const declared::GappedGemm& in) {
  const Tensor& out = in.out;
  const int m = in.size.m, n = in.size.n;
  Problem problem{};
  problem.depth = in.size.k;
  require(problem.depth > 0 && problem.depth % 16 == 0,
          "a must have a k that is a positive multiple of 16, got ", problem.depth);
  problem.has_column_scales = n > 1 && in.b_scales.size(0) == n;
  problem.a = check_operand(in.a, in.a_scales, m, "[m, k / 128]");
  problem.b =
      check_operand(in.b, in.b_scales, problem.has_column_scales ? n : int(ceil_div<int64_t>(n, kBlock)),
                    "[n, k / 128] or [n / 128, k / 128]");
  problem.blocks = ceil_div(problem.depth, kBlock);
  problem.heads = check_heads(in);

  const int64_t columns = n + int64_t{problem.heads.gap} * (n / problem.heads.width.value);
  require(columns <= kLargestSize, "head_splits must give at most 2^28 columns, got ", columns, kLimit);
  problem.out = out.require_shape({m, columns}, "[m, n + gap * heads]").data();
  problem.out_row_bytes = out.byte_stride(0);
  problem.out_columns = int(columns);
  problem.is_float32 = out.dtype() == ATTNGEN_FP32;
  problem.writes_pairs = is_aligned(problem, 2) && problem.heads.splits_at_multiples_of(2);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.a.rows > 0 && problem.b.rows > 0);
}

TensorMap matrix_map(const void* base, int rows, int columns, int64_t row_bytes, int element, int box_rows) {
  const uint64_t stride = rows > 1 ? row_bytes : int64_t{columns} * element;
  const uint32_t box_columns = 128 / element;
  return driver::tensor_map(
      {base, 2, {uint64_t(columns), uint64_t(rows)}, {stride}, {box_columns, uint32_t(box_rows)}, element});
}

void launch_hopper(const Problem& problem, const Kernel& kernel, const Call& call) {
  const Operand &a = problem.a, &b = problem.b;
  const int blocks = call.target.multiprocessors;
  namespace paired = hopper::paired;
  driver::Launch launch{0, paired::kThreads, kernel.tiles.shared_bytes, "_paired"};
  const bool is_paired = paired::is_faster(problem, blocks) &&
                         driver::largest_cluster(kernel, launch, call.target) >= paired::kBlocks;
  hopper::Params params{};
  params.problem = problem;
  params.a =
      matrix_map(a.values, a.rows, problem.depth, a.row_bytes, 1, is_paired ? kBlock : hopper::kTileRows);
  params.b = matrix_map(b.values, b.rows, problem.depth, b.row_bytes, 1, kBlock);
  params.stores_by_tma = !problem.is_float32 && is_aligned(problem, 8) &&
                         problem.heads.splits_at_multiples_of(hopper::kStoreColumns);
  if (params.stores_by_tma)
    params.out =
        matrix_map(problem.out, a.rows, problem.out_columns, problem.out_row_bytes, 2, hopper::kStoreRows);
  if (is_paired) {
    params.squares = paired::Squares::of(a.rows, b.rows);
    launch.blocks = std::min(params.squares.count(), blocks / paired::kBlocks) * paired::kBlocks;
    launch.cluster_blocks = paired::kBlocks;
  } else {
    params.walks = hopper::Walks::of(a.rows, b.rows, blocks);
    launch = {unsigned(std::min(params.walks.count(), blocks)), hopper::kThreads, kernel.tiles.shared_bytes};
  }
  launch.overlaps_previous = true;
  driver::launch(kernel, launch, &params, call);
}

void launch(const Problem& problem, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  const unsigned tiles = ceil_div(problem.a.rows, portable::kTileRows) * ceil_div(problem.b.rows, kBlock);
  if (tiles == 0) return;
  if (kernel.backend == Backend::hopper) return launch_hopper(problem, kernel, call);
  driver::launch(kernel, {tiles, portable::kThreads, kernel.tiles.shared_bytes}, &problem, call);
}

}  // namespace
}  // namespace attngen::gapped_gemm

ATTNGEN_ENTRIES(gapped_gemm, gapped_gemm::check, gapped_gemm::plan, gapped_gemm::launch)
