#include "indexer/logits/checks.h"

#include "host/checks/overlap.h"
#include "host/checks/page_map.h"
#include "indexer/format_checks.h"

namespace attngen::indexer {
namespace {

constexpr int kMaxRows = 1 << 24, kMaxBlocks = 1 << 14;

Sequences count_queries(const Tensor& source, int batch, int next_n) {
  const int64_t rows = int64_t{batch} * next_n;
  require(rows <= kMaxRows, source.name(), " must have at most 2^24 queries, got ", rows, kLimit);
  return {int(rows), Divisor::of(greater(next_n, 1)), {}, 0, nullptr};
}

Sequences check_sequences(const Tensor& kv_lens, const Tensor& indices, int batch, int next_n) {
  Sequences queries = count_queries(kv_lens, batch, next_n);
  const bool is_causal = kv_lens.ndim() == 1;
  kv_lens.require_dtype({ATTNGEN_INT32})
      .require_shape(is_causal ? Shape{batch} : Shape{batch, next_n},
                     is_causal ? "[batch]" : "[batch, next_n]");
  queries.lengths = leading_rows(kv_lens, kv_lens.ndim());
  queries.shortening = is_causal;
  queries.indices = indices.only_with(next_n == 1, "a next_n of 1").indices({batch}, "[batch]");
  return queries;
}

int check_blocks(const Tensor& schedule) {
  schedule.indices({Shape::kAny, 2}, "[blocks + 1, 2]");
  const int blocks = schedule.size(0) - 1;
  require(0 < blocks && blocks <= kMaxBlocks, schedule.name(), " must be for 1 to ", kMaxBlocks,
          " blocks, got ", blocks);
  require(schedule.stride(0) == 2, schedule.name(), " must be contiguous, got a stride of ",
          schedule.stride(0), kLimit);
  return blocks;
}

// A tensor with a value for each head of each query, on one axis of queries or on q's two.
Rows by_query(const Tensor& tensor, int query_axes, int next_n) {
  if (!tensor || query_axes == 2) return leading_rows(tensor, 3);
  return {tensor.data(), next_n * tensor.byte_stride(0), tensor.byte_stride(0), tensor.byte_stride(1)};
}

void check_queries(const Tensor& q, const Tensor& q_scales, const Tensor& weights, Problem& problem) {
  const RowFormat row = check_quantized(q, q_scales);
  const int heads = q.size(-2), axes = q.ndim() - 2, next_n = problem.queries.next_n.value;
  require(0 < heads && heads <= kMaxHeads, "q must have 1 to ", kMaxHeads, " heads, got ", heads);
  problem.format = row.format;
  problem.dim = row.dim;
  problem.heads = heads;
  problem.head_bits = heads <= 32 ? 5 : 6;
  problem.q = {by_query(q, axes, next_n), by_query(q_scales, axes, next_n)};

  weights.require_dtype({ATTNGEN_FP32, ATTNGEN_BF16});
  if (axes == 2 && weights.ndim() == 3) {
    weights.require_shape(q.leading_shape(3), "[batch, next_n, heads]");
  } else {
    weights.require_shape({problem.queries.rows, heads}, "[queries, heads]");
  }
  problem.weights = by_query(weights, weights.ndim() - 1, next_n);
  problem.has_bf16_weights = weights.dtype() == ATTNGEN_BF16;
}

void check_out(const Tensor& out, Problem& problem) {
  out.require_dtype({ATTNGEN_FP32, ATTNGEN_BF16})
      .require_shape({problem.queries.rows, Shape::kAny}, "[queries, columns]")
      .require_rows(out.element_bytes())
      .require_writable();
  require(out.size(1) <= kMaxKeys, "out must have at most 2^30 columns, got ", out.size(1), kLimit);
  problem.out = out.data();
  problem.out_stride = out.byte_stride(0);
  problem.columns = out.size(1);
  problem.out_bytes = out.element_bytes();
}

void check_packed_keys(const attngen_indexer_logits_params& params, const TensorReader& reader,
                       const Tensor& out, Problem& problem) {
  const Tensor k = reader.required("k", params.k), k_scales = reader.required("k_scales", params.k_scales);
  const RowFormat row = check_quantized(k.require_ndim(2, "[keys, dim]"), k_scales);
  require(row.format == problem.format, "k must be ", problem.format == IndexFormat::fp4 ? "FP4" : "FP8",
          " like q, got ", dtype_name(k.dtype()));
  require(row.dim == problem.dim, "k must have a head size of ", problem.dim, " like q, got ", row.dim);
  k_scales.require_rows();
  problem.key_count = k.size(0);
  require(problem.key_count <= kMaxKeys, "k must have at most 2^30 keys, got ", problem.key_count, kLimit);
  problem.k = {{k.data(), 0, k.byte_stride(0), 0}, {k_scales.data(), 0, k_scales.byte_stride(0), 0}};
  const Tensor starts = reader.required("starts", params.starts), ends = reader.required("ends", params.ends);
  problem.starts = starts.indices({problem.queries.rows}, "[queries]");
  problem.ends = ends.indices({problem.queries.rows}, "[queries]");
  require_apart(out, k, k_scales, starts, ends);
  problem.compresses = params.compressed;
  require(problem.compresses || problem.columns == problem.key_count,
          "out must have a column for each of the ", problem.key_count, " keys, got ", problem.columns);
}

void refuse_other_kind(const attngen_indexer_logits_params& params, const TensorReader& reader,
                       bool is_paged) {
  const auto only_with = [&](bool has, const char* needs, const char* name, const attngen_tensor& view) {
    reader.optional(name, view).only_with(has, needs);
  };
  constexpr const char* kPacked = "packed keys, not a cache";
  only_with(!is_paged, kPacked, "k", params.k);
  only_with(!is_paged, kPacked, "k_scales", params.k_scales);
  only_with(!is_paged, kPacked, "starts", params.starts);
  only_with(!is_paged, kPacked, "ends", params.ends);
  require(!is_paged || !params.compressed, "compressed needs ", kPacked);
  only_with(is_paged, "a cache", "page_table", params.page_table);
  only_with(is_paged, "a cache", "kv_lens", params.kv_lens);
  only_with(is_paged, "a cache", "indices", params.indices);
  only_with(is_paged, "a cache", "schedule", params.schedule);
}

}  // namespace

CheckedLogits check_logits(const attngen_indexer_logits_params& params, const TensorReader& reader) {
  const Tensor q = reader.required("q", params.q), cache = reader.optional("cache", params.cache);
  refuse_other_kind(params, reader, bool(cache));
  const Tensor q_scales = reader.optional("q_scales", params.q_scales);
  const Tensor weights = reader.required("weights", params.weights), out = reader.required("out", params.out);
  Problem problem{};
  if (cache) {
    q.require_ndim(4, "[batch, next_n, heads, dim]");
    const Tensor kv_lens = reader.required("kv_lens", params.kv_lens);
    const Tensor indices = reader.optional("indices", params.indices);
    problem.queries = check_sequences(kv_lens, indices, q.size(0), q.size(1));
    require_apart(out, kv_lens, indices);
  } else {
    problem.queries = count_queries(q, q.require_ndim(3, "[queries, heads, dim]").size(0), 1);
  }
  check_queries(q, q_scales, weights, problem);
  check_out(out, problem);
  require_apart(out, q, q_scales, weights);
  problem.cleans = params.clean;
  problem.needs_whole_ranges = params.whole_ranges;
  problem.first_request = params.first_request;
  require(0 <= params.first_request && params.first_request <= INT32_MAX - kMaxRows,
          "first_request must be at least 0 and under 2^31 - 2^24, got ", params.first_request);
  if (!cache) {
    check_packed_keys(params, reader, out, problem);
    return {problem, 0};
  }

  problem.k = check_cache(cache, {problem.format, problem.dim});
  const attngen_tensor none{};
  const Tensor page_table = reader.required("page_table", params.page_table);
  problem.page_map = check_page_map(cache, q.size(0), {page_table, reader.optional("", none), 0, 0});
  problem.key_count = lesser(problem.page_map.capacity, problem.columns);
  problem.is_cache_empty = cache.empty();
  const Tensor schedule = reader.required("schedule", params.schedule);
  problem.schedule = schedule.data<Boundary>();
  require_apart(out, cache, page_table, schedule);
  return {problem, check_blocks(schedule)};
}

ScheduleProblem check_schedule(const attngen_indexer_schedule_params& params, const TensorReader& reader) {
  const Tensor kv_lens = reader.required("kv_lens", params.kv_lens), out = reader.required("out", params.out);
  const Tensor indices = reader.optional("indices", params.indices);
  require(params.next_n >= 0, "next_n must be at least 0, got ", params.next_n);
  require_apart(out.require_writable(), kv_lens, indices);
  const int batch = kv_lens.ndim() ? kv_lens.size(0) : 1;
  return {check_sequences(kv_lens, indices, batch, params.next_n), out.data<Boundary>(), check_blocks(out)};
}

}  // namespace attngen::indexer
