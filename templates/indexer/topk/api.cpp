// Checks and launches top-k.
#include "generated/arguments/topk.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/topk/checks.h"

namespace attngen::topk {
namespace {

constexpr int kMostRows = INT32_MAX / kMostBlocks;

Problem check(const declared::TopK& in) {
  const int rows = in.size.rows;
  require(rows <= kMostRows, "scores must have at most ", kMostRows, " rows, got ", rows, kLimit);
  require(in.first_request <= INT32_MAX - rows, "first_request must leave all rows under 2^31, got ",
          in.first_request);
  require(in.size.k > 0, "k must be at least 1, got 0");
  Problem problem{};
  problem.scores = scores_of(in);
  problem.k = in.size.k;
  problem.out = in.out.data<int32_t>();
  problem.out_stride = in.out.stride(0);
  problem.counts = in.counts_out.data<int32_t>();
  if (in.blocks) {
    const int64_t keys = int64_t{in.blocks.size(1)} * in.block_size;
    require(keys == in.size.columns, "scores must have a column for each of the ", keys, " listed keys, got ",
            in.size.columns);
    problem.blocks = in.blocks.table();
    problem.block_size = Divisor::of(in.block_size);
  }
  problem.relative = in.relative;
  problem.nan_is_highest = in.nan_is_highest;
  problem.pages = pages_of(in);
  problem.first_request = int(in.first_request);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.scores.rows > 0);
}

driver::Launch launch_of(int rows, Split split) {
  driver::Launch launch{unsigned(rows * split.blocks.value), split.threads(), split.shared_bytes()};
  launch.overlaps_previous = true;
  launch.cluster_blocks = split.blocks.value;
  launch.entry_suffix = split.streams() ? "_streaming" : "";
  return launch;
}

Split split_for(const Problem& problem, const Kernel& kernel, const Target& target) {
  const Split best = Split::of(problem.scores.columns, kMostBlocks);
  if (best.blocks.value == 1) return best;
  return Split::of(problem.scores.columns,
                   driver::largest_cluster(kernel, launch_of(problem.scores.rows, best), target));
}

void launch(const Problem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  Problem problem = checked;
  problem.split = split_for(problem, kernel, call.target);
  problem.alarm = call.alarm;
  driver::launch(kernel, launch_of(problem.scores.rows, problem.split), &problem, call);
}

}  // namespace
}  // namespace attngen::topk

ATTNGEN_ENTRIES(topk, topk::check, topk::plan, topk::launch)
