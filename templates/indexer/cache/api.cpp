// Checks and launches the indexer's quantize, append and gather.
#include <climits>

#include "generated/arguments/index_cache.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/cache/problem.h"
#include "indexer/format_checks.h"

namespace attngen::index_cache {
namespace {

// A single axis of rows counts tokens.
Rows rows_of(const Tensor& tensor, int axes) {
  if (axes == 1 && tensor) return {tensor.data(), 0, tensor.byte_stride(0), 0};
  return indexer::leading_rows(tensor, axes);
}

// `tensor` has one to three leading axes.
Problem over_rows_of(const Tensor& tensor, Task task) {
  const int axes = tensor.ndim() - 1;
  int64_t rows = 1;
  for (int axis = 0; axis < axes; ++axis) {
    rows *= tensor.size(axis);
    require(rows <= INT_MAX, tensor.name(), " must have under 2^31 rows, got shape ", tensor.shape(), kLimit);
  }
  Problem problem{};
  problem.task = task;
  problem.rows = int(rows);
  problem.tokens = Divisor::of(greater(tensor.size(axes == 1 ? 0 : 1), 1));
  problem.heads = Divisor::of(axes == 3 ? greater(tensor.size(2), 1) : 1);
  return problem;
}

void check_source(const Tensor& x, bool to_fp8, Problem& problem) {
  problem.dim = indexer::check_dim(x, x.size(-1), to_fp8);
  problem.x = rows_of(x, x.ndim() - 1);
  problem.is_float32 = x.dtype() == ATTNGEN_FP32;
  problem.dtype = x.dtype() == ATTNGEN_FP16 ? Dtype::fp16 : Dtype::bf16;
}

// Gives the head size.
int check_packed(const Tensor& values, const Tensor& scales, Problem& problem) {
  const indexer::RowFormat row = indexer::check_quantized(values, scales);
  problem.format = row.format;
  problem.packed = {rows_of(values, values.ndim() - 1), rows_of(scales, scales.ndim())};
  return row.dim;
}

void check_paging(const Tensor& cache, const Tensor& page_table, Problem& problem) {
  problem.cache = indexer::check_cache(cache, {problem.format, problem.dim});
  problem.page_map = check_page_map(cache, page_table);
}

Problem check_quantize(const declared::IndexerQuantize& in) {
  in.values.require_ndim(in.x.ndim(), "[..., bytes], with the leading axes of x");
  in.scales.require_ndim(in.x.ndim() - 1, "[...], the leading axes of x");
  Problem problem = over_rows_of(in.x, Task::quantize);
  check_source(in.x, in.values.dtype() == ATTNGEN_FP8_E4M3, problem);
  problem.power_of_two = in.power_of_two;
  const int dim = check_packed(in.values, in.scales, problem);
  require(dim == problem.dim, "values must have a head size of ", problem.dim, " like x, got ", dim);
  return problem;
}

Problem check_append(const declared::IndexerAppend& in) {
  Problem problem = over_rows_of(in.k, Task::append);
  problem.format = indexer::format_in(in.cache, in.k.size(-1));
  check_source(in.k, problem.format == IndexFormat::fp8, problem);
  problem.power_of_two = in.power_of_two;
  check_paging(in.cache, in.page_table, problem);
  problem.batch = in.cu_seqlens_q ? in.size.batch : in.k.size(0);
  problem.cu_seqlens = in.cu_seqlens_q.data<int32_t>();
  problem.kv_lens = in.kv_lens.data<int32_t>();
  problem.slot_mapping = rows_of(in.slot_mapping, in.k.ndim() - 1);
  problem.has_wide_slots = in.slot_mapping.dtype() == ATTNGEN_INT64;
  problem.tokens_are_requests = in.k.ndim() == 2 && !in.cu_seqlens_q;
  return problem;
}

Problem check_gather(const declared::IndexerGather& in) {
  Problem problem = over_rows_of(in.values, Task::gather);
  problem.dim = check_packed(in.values, in.scales, problem);
  problem.batch = in.size.batch;
  problem.cu_seqlens = in.cu_seqlens_k.data<int32_t>();
  check_paging(in.cache, in.page_table, problem);
  return problem;
}

// Even without rows, there may be bad offsets to report.
unsigned blocks_of(const Problem& problem) {
  const bool has_offsets = problem.cu_seqlens && problem.batch > 0;
  return greater<int64_t>(ceil_div<int64_t>(problem.rows, kThreads >> problem.lane_bits()), has_offsets);
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), blocks_of(problem) > 0);
}

void launch(const Problem& checked, const Call& call) {
  Problem problem = checked;
  problem.alarm = call.alarm;
  const driver::Launch launch{blocks_of(problem), kThreads, 0,
                              problem.task == Task::quantize ? "" : "_cached"};
  driver::launch(require_kernel(Key{}, call.target), launch, &problem, call);
}

}  // namespace
}  // namespace attngen::index_cache

ATTNGEN_ENTRIES(indexer_quantize, index_cache::check_quantize, index_cache::plan, index_cache::launch)
ATTNGEN_ENTRIES(indexer_append, index_cache::check_append, index_cache::plan, index_cache::launch)
ATTNGEN_ENTRIES(indexer_gather, index_cache::check_gather, index_cache::plan, index_cache::launch)
