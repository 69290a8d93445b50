// Checks and launches top-k.
#include <algorithm>

#include "attngen/topk.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "host/overlap.h"
#include "indexer/topk/problem.h"

namespace attngen::topk {
namespace {

constexpr int kMostRows = INT32_MAX / kMostBlocks;

Format format_of(const Tensor& scores) {
  if (scores.require_dtype({ATTNGEN_FP32, ATTNGEN_BF16, ATTNGEN_FP16}).dtype() == ATTNGEN_FP32)
    return Format::fp32;
  return scores.dtype() == ATTNGEN_BF16 ? Format::bf16 : Format::fp16;
}

Pages check_pages(const attngen_topk_params& params, const Tensor& table, const Tensor& sequences, int rows) {
  sequences.only_with(bool(table), "a page table");
  if (!table) {
    require(params.page_size == 0, "page_size needs a page table");
    return {};
  }
  require(!params.relative, "relative and page_table exclude each other");
  require(params.page_size > 0, "page_table needs a page_size of at least 1, got ", params.page_size);
  Pages pages{};
  pages.table = table.index_table({Shape::kAny, Shape::kAny}, "[batch, pages]");
  pages.sequences = sequences.indices({rows}, "[rows]");
  pages.batch = table.size(0);
  pages.width = table.size(1);
  require(sequences || rows == 0 || (pages.batch > 0 && rows % pages.batch == 0),
          "page_table must have a number of rows that divides ", rows, ", or come with sequences, got ",
          pages.batch);
  pages.rows_per_sequence = Divisor::of(std::max(rows / std::max(pages.batch, 1), 1));
  pages.size = Divisor::of(params.page_size);
  return pages;
}

Problem check(const attngen_topk_params& params, const TensorReader& reader) {
  const Tensor scores = reader.required("scores", params.scores), out = reader.required("out", params.out);
  const Tensor counts = reader.optional("counts_out", params.counts);
  Problem problem{};
  problem.format = format_of(scores);
  scores.require_ndim(2, "[rows, columns]").require_rows(scores.element_bytes());
  const int rows = problem.rows = scores.size(0);
  require(rows <= kMostRows, "scores must have at most ", kMostRows, " rows, got ", rows, kLimit);
  require(0 <= params.first_request && params.first_request <= INT32_MAX - rows,
          "first_request must be at least 0, and leave all rows under 2^31, got ", params.first_request);
  problem.first_request = int(params.first_request);
  problem.scores = scores.data();
  problem.row_bytes = scores.byte_stride(0);
  problem.columns = scores.size(1);

  problem.out_stride = out.require_writable().index_table({rows, Shape::kAny}, "[rows, k]").row_stride;
  problem.out = out.data<int32_t>();
  problem.k = out.size(1);
  require(problem.k > 0, "k must be at least 1, got 0");
  counts.indices({rows}, "[rows]");
  problem.counts = counts.data<int32_t>();

  const Tensor starts = reader.optional("starts", params.starts), ends = reader.optional("ends", params.ends);
  problem.starts = starts.indices({rows}, "[rows]");
  problem.ends = ends.indices({rows}, "[rows]");
  problem.compressed = params.compressed;
  problem.relative = params.relative;
  const Tensor table = reader.optional("page_table", params.page_table);
  const Tensor sequences = reader.optional("sequences", params.sequences);
  problem.pages = check_pages(params, table, sequences, rows);
  require_apart(out, scores, counts, starts, ends, table, sequences);
  require_apart(counts, scores, starts, ends, table, sequences);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.rows > 0);
}

driver::Launch launch_of(int rows, Split split) {
  driver::Launch launch{unsigned(rows * split.blocks.value), split.threads(), split.shared_bytes()};
  launch.overlaps_previous = true;
  launch.cluster_blocks = split.blocks.value;
  launch.entry_suffix = split.streams() ? "_streaming" : "";
  return launch;
}

Split split_for(const Problem& problem, const Kernel& kernel, const Target& target) {
  const Split best = Split::of(problem.columns, kMostBlocks);
  if (best.blocks.value == 1) return best;
  return Split::of(problem.columns, driver::largest_cluster(kernel, launch_of(problem.rows, best), target));
}

void launch(const Problem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  Problem problem = checked;
  problem.split = split_for(problem, kernel, call.target);
  problem.alarm = call.alarm;
  driver::launch(kernel, launch_of(problem.rows, problem.split), &problem, call);
}

}  // namespace
}  // namespace attngen::topk

ATTNGEN_ENTRIES(topk, topk::check, topk::plan, topk::launch)
