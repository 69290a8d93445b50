// Checks and launches the indexer's quantize, append and gather.
#include <climits>

#include "attngen/index_cache.h"
#include "generated/keys.h"
#include "host/checks/overlap.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/cache/problem.h"
#include "indexer/format_checks.h"

namespace attngen::index_cache {
namespace {

using indexer::RowFormat;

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

void check_source(const Tensor& x, Problem& problem) {
  x.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP32});
  problem.dim = indexer::check_dim(x, x.size(-1));
  problem.x = rows_of(x.require_rows(), x.ndim() - 1);
  problem.is_float32 = x.dtype() == ATTNGEN_FP32;
  problem.dtype = x.dtype() == ATTNGEN_FP16 ? Dtype::fp16 : Dtype::bf16;
}

RowFormat check_packed(const Tensor& values, const Tensor& scales, Problem& problem) {
  const RowFormat row = indexer::check_quantized(values.require_writable(), scales.require_writable());
  require_apart(values, scales);
  problem.format = row.format;
  problem.packed = {rows_of(values, values.ndim() - 1), rows_of(scales, scales.ndim())};
  return row;
}

void check_offsets(const Tensor& cu_seqlens, Problem& problem) {
  problem.cu_seqlens = cu_seqlens.indices({Shape::kAny}, "[batch + 1]");
  problem.batch = cu_seqlens.size(0) - 1;
  require(problem.batch >= 0, cu_seqlens.name(), " must have batch + 1 offsets, got none");
}

void check_paging(const Tensor& cache, const Tensor& page_table, const TensorReader& reader,
                  Problem& problem) {
  const attngen_tensor none{};
  problem.cache = indexer::check_cache(cache, {problem.format, problem.dim});
  problem.page_map = check_page_map(cache, problem.batch, {page_table, reader.optional("", none), 0, 0});
}

Problem check_quantize(const attngen_indexer_quantize_params& params, const TensorReader& reader) {
  const Tensor x = reader.required("x", params.x), values = reader.required("values", params.values);
  require(2 <= x.ndim() && x.ndim() <= 4, "x must have shape [..., dim] with one to three leading axes, got ",
          x.shape());
  Problem problem = over_rows_of(x, Task::quantize);
  check_source(x, problem);
  values.require_shape(x.leading_shape(x.ndim() - 1).with({Shape::kAny}), "[..., bytes]");
  const Tensor scales = reader.required("scales", params.scales);
  const RowFormat row = check_packed(values, scales, problem);
  require_apart(values, x);
  require_apart(scales, x);
  require(row.dim == problem.dim, "values must have a head size of ", problem.dim, " like x, got ", row.dim);
  return problem;
}

Problem check_append(const attngen_indexer_append_params& params, const TensorReader& reader) {
  const Tensor k = reader.required("k", params.k), cache = reader.required("cache", params.cache);
  const Tensor page_table = reader.optional("page_table", params.page_table);
  const Tensor kv_lens = reader.optional("kv_lens", params.kv_lens);
  const Tensor slots = reader.optional("slot_mapping", params.slot_mapping);
  const Tensor cu_seqlens = reader.optional("cu_seqlens_q", params.cu_seqlens_q);
  require(slots ? !page_table && !kv_lens : page_table && kv_lens,
          "append needs either page_table and kv_lens, or slot_mapping");
  const bool is_ragged = cu_seqlens || (slots && k.ndim() == 2);
  k.require_ndim(is_ragged ? 2 : 3, is_ragged ? "[tokens, dim]" : "[batch, tokens, dim]");

  Problem problem = over_rows_of(k, Task::append);
  check_source(k, problem);
  problem.batch = k.size(0);
  if (cu_seqlens) check_offsets(cu_seqlens, problem);
  const bool is_fp4 = cache.ndim() == 4 && cache.size(3) == problem.dim / 2 + indexer::kScaleBytes;
  problem.format = is_fp4 ? IndexFormat::fp4 : IndexFormat::fp8;
  check_paging(cache.require_writable(), page_table, reader, problem);
  problem.kv_lens = kv_lens.indices({problem.batch}, "[batch]");
  slots.require_dtype({ATTNGEN_INT32, ATTNGEN_INT64})
      .require_shape(k.leading_shape(k.ndim() - 1), "[...], one for each key");
  problem.slot_mapping = rows_of(slots, k.ndim() - 1);
  problem.has_wide_slots = slots.dtype() == ATTNGEN_INT64;
  problem.tokens_are_requests = is_ragged && !cu_seqlens;
  require_apart(cache, k, page_table, kv_lens, slots, cu_seqlens);
  return problem;
}

Problem check_gather(const attngen_indexer_gather_params& params, const TensorReader& reader) {
  const Tensor values = reader.required("values", params.values),
               scales = reader.required("scales", params.scales);
  const Tensor cache = reader.required("cache", params.cache);
  const Tensor page_table = reader.required("page_table", params.page_table);
  const Tensor cu_seqlens = reader.required("cu_seqlens_k", params.cu_seqlens_k);
  Problem problem = over_rows_of(values.require_ndim(2, "[tokens, dim]"), Task::gather);
  problem.dim = check_packed(values, scales, problem).dim;
  check_offsets(cu_seqlens, problem);
  check_paging(cache, page_table, reader, problem);
  require_apart(values, cache, page_table, cu_seqlens);
  require_apart(scales, cache, page_table, cu_seqlens);
  return problem;
}

// Even without rows, there may be bad offsets to report.
unsigned blocks_of(const Problem& problem) {
  const bool has_offsets = problem.cu_seqlens && problem.batch > 0;
  return greater<int64_t>(ceil_div<int64_t>(problem.rows, kThreads / kRowLanes), has_offsets);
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
