#include "indexer/logits/checks.h"

#include "host/checks/page_map.h"
#include "indexer/format_checks.h"
#include "indexer/topk/checks.h"

namespace attngen::indexer {
namespace {

constexpr int kMaxRows = 1 << 24, kMaxBlocks = 1 << 14;

Sequences count_queries(const Tensor& source, int batch, int next_n) {
  const int64_t rows = int64_t{batch} * next_n;
  require(rows <= kMaxRows, source.name(), " must have at most 2^24 queries, got ", rows, kLimit);
  return {int(rows), Divisor::of(greater(next_n, 1)), {}, 0, nullptr};
}

Sequences check_sequences(const Tensor& kv_lens, const Tensor& indices, int next_n) {
  Sequences queries = count_queries(kv_lens, kv_lens.size(0), next_n);
  queries.lengths = leading_rows(kv_lens, kv_lens.ndim());
  queries.shortening = kv_lens.ndim() == 1;
  queries.indices = indices.only_with(next_n == 1, "a next_n of 1").data<int32_t>();
  return queries;
}

int check_blocks(const Tensor& schedule) {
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

void check_queries(const declared::IndexerLogits& in, Problem& problem) {
  const RowFormat row = check_quantized(in.q, in.q_scales);
  const int heads = in.size.heads, axes = in.q.ndim() - 2, next_n = problem.queries.next_n.value;
  require(0 < heads && heads <= kMaxHeads, "q must have 1 to ", kMaxHeads, " heads, got ", heads);
  problem.format = row.format;
  problem.dim = row.dim;
  problem.heads = heads;
  problem.head_bits = heads <= 32 ? 5 : 6;
  problem.q = {by_query(in.q, axes, next_n), by_query(in.q_scales, axes, next_n)};

  if (in.weights.ndim() == 2) in.weights.require_shape({problem.queries.rows, heads}, "[queries, heads]");
  problem.weights = by_query(in.weights, in.weights.ndim() - 1, next_n);
  problem.has_bf16_weights = in.weights.dtype() == ATTNGEN_BF16;
}

void check_out(const Tensor& out, Problem& problem) {
  out.require_shape({problem.queries.rows, Shape::kAny}, "[queries, columns]");
  require(out.size(1) <= kMaxKeys, "out must have at most 2^30 columns, got ", out.size(1), kLimit);
  problem.out = out.data();
  problem.out_stride = out.byte_stride(0);
  problem.columns = out.size(1);
  problem.out_bytes = out.element_bytes();
}

void check_packed_keys(const declared::IndexerLogits& in, Problem& problem) {
  const RowFormat row = check_quantized(in.k, in.k_scales);
  require(row.format == problem.format, "k must be ", problem.format == IndexFormat::fp4 ? "FP4" : "FP8",
          " like q, got ", dtype_name(in.k.dtype()));
  require(row.dim == problem.dim, "k must have a head size of ", problem.dim, " like q, got ", row.dim);
  problem.key_count = in.size.keys;
  require(problem.key_count <= kMaxKeys, "k must have at most 2^30 keys, got ", problem.key_count, kLimit);
  problem.k = {{in.k.data(), 0, in.k.byte_stride(0), 0},
               {in.k_scales.data(), 0, in.k_scales.byte_stride(0), 0}};
  problem.starts = in.starts.data<int32_t>();
  problem.ends = in.ends.data<int32_t>();
  problem.compresses = in.compressed;
  require(problem.compresses || in.blocks || problem.columns == problem.key_count,
          "out must have a column for each of the ", problem.key_count, " keys, got ", problem.columns);
}

void check_paged_keys(const declared::IndexerLogits& in, Problem& problem) {
  problem.k = check_cache(in.cache, {problem.format, problem.dim});
  problem.page_map = check_page_map(in.cache, in.page_table);
  problem.key_count = lesser(problem.page_map.capacity, in.blocks ? kMaxKeys : problem.columns);
  problem.has_cache = true;
  problem.is_cache_empty = in.cache.empty();
  require(in.schedule || in.blocks, "cache needs schedule");  // which the reference does without
  problem.schedule = in.schedule.data<Boundary>();
}

void check_lists(const declared::IndexerLogits& in, Problem& problem) {
  require(in.block_size % listed::kOctetKeys == 0, "block_size must be a multiple of 8, got ", in.block_size);
  require(problem.dim <= kUsualChannels, "blocks needs a head size of at most 128, got ", problem.dim);
  in.blocks.require_shape({problem.queries.rows, Shape::kAny}, "[queries, n]");
  const int64_t columns = int64_t{in.blocks.size(1)} * in.block_size;
  require(columns == problem.columns, "out must have a column for each of the ", columns,
          " listed keys, got ", problem.columns);
  require(columns <= listed::kMostColumns, "blocks must list at most 2^28 keys in a row, got ", columns,
          kLimit);
  problem.blocks = in.blocks.table();
  problem.block_size = Divisor::of(in.block_size);
}

}  // namespace

CheckedLogits check_logits(const declared::IndexerLogits& in) {
  Problem problem{};
  problem.queries = in.cache ? check_sequences(in.kv_lens, in.indices, in.size.next_n)
                             : count_queries(in.q, in.size.queries, 1);
  check_queries(in, problem);
  check_out(in.out, problem);
  (in.cache ? check_paged_keys : check_packed_keys)(in, problem);
  if (in.blocks) check_lists(in, problem);
  if (in.maxima_out) problem.maxima = topk::maxima_of(in, in.maxima_out, problem.columns);
  problem.cleans = in.clean;
  problem.needs_whole_ranges = in.whole_ranges;
  problem.first_request = in.first_request;
  return {problem, in.schedule ? check_blocks(in.schedule) : 0};
}

ScheduleProblem check_schedule(const declared::IndexerSchedule& in) {
  if (in.kv_lens.ndim() == 2) in.kv_lens.require_shape({in.size.batch, in.next_n}, "[batch, next_n]");
  return {check_sequences(in.kv_lens, in.indices, in.next_n), in.out.data<Boundary>(), check_blocks(in.out)};
}

}  // namespace attngen::indexer
