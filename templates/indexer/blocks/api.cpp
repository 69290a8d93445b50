// Checks and launches block_maxima, logit_maxima and expand_groups.
#include "generated/arguments/key_blocks.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/blocks/problem.h"
#include "indexer/format_checks.h"
#include "indexer/topk/checks.h"

namespace attngen::key_blocks {
namespace {

constexpr int kMostCount = 1 << 30;  // of rows, keys, blocks or places

int tiles_of(const MaximaProblem& problem, int tile_rows) {
  return problem.batch + ceil_div(problem.all_tokens * problem.heads.value, tile_rows);
}

MaximaProblem check_maxima(const declared::BlockMaxima& in) {
  const bool is_ragged = bool(in.cu_seqlens_q);
  const int64_t tokens = is_ragged ? in.size.tokens : in.size.batch * in.size.tokens;
  require(tokens <= kMostCount / greater<int64_t>(in.size.heads, 1) && in.size.batch <= kMostCount &&
              in.size.blocks <= kMostCount,
          "out must have at most ", kMostCount, " rows and blocks, got shape ", in.out.shape(), kLimit);
  MaximaProblem problem{};
  problem.dtype = activation_dtype(in.q);
  problem.dim = indexer::check_dim(in.q, in.size.dim, /*is_fp8=*/false);
  problem.q = in.q.rows(is_ragged);
  problem.cache = in.cache.rows();
  problem.out = in.out.rows(is_ragged);
  problem.heads = Divisor::of(greater<int>(in.size.heads, 1));
  problem.tokens = Divisor::of(greater<int>(in.size.tokens, 1));
  problem.batch = in.size.batch;
  problem.all_tokens = int(tokens);
  problem.cu_seqlens = in.cu_seqlens_q.data<int32_t>();
  problem.kv_lens = in.kv_lens.data<int32_t>();
  problem.page_map = check_page_map(in.cache, in.page_table);
  problem.block_size = Divisor::of(in.block_size);
  problem.blocks = in.size.blocks;
  problem.first_blocks = in.first_blocks;
  problem.last_blocks = in.last_blocks;
  problem.most_keys =
      int(lesser<int64_t>(in.size.blocks * in.block_size, lesser(problem.page_map.capacity, kMostCount)));
  problem.tiles = in.q.empty() || !problem.batch ? 0 : tiles_of(problem, kTileRows);
  return problem;
}

Plan plan_maxima(const MaximaProblem& problem, const Target& target) {
  return single_launch(topk::require_kernel({}, target), problem.tiles > 0);
}

// Takes the split that finishes soonest, if all tiles have the most keys.
void launch_on_hopper(MaximaProblem problem, const Kernel& kernel, const Call& call) {
  constexpr int kStartCost = 2, kMostSplits = 256;  // the first in steps
  const int steps = ceil_div(problem.most_keys, hopper::kStepKeys);
  problem.tiles = tiles_of(problem, hopper::kTileRows);
  const auto duration = [&](int64_t splits) {
    return ceil_div<int64_t>(problem.tiles * splits, call.target.multiprocessors) *
           (ceil_div<int64_t>(steps, splits) + kStartCost);
  };
  int best = 1;
  for (int splits = 2; splits <= lesser(lesser(steps, kMostSplits), kMostCount / problem.tiles); ++splits) {
    if (duration(splits) < duration(best)) best = splits;
  }
  problem.splits = Divisor::of(best);
  driver::launch(
      kernel,
      {unsigned(problem.tiles * best), hopper::kThreads, hopper::kSharedBytes, "_block_maxima_hopper"},
      &problem, call);
}

void launch_maxima(const MaximaProblem& checked, const Call& call) {
  constexpr int kWantedBlocksPerSm = 24;  // several waves, since the tiles' lengths differ
  const Kernel& kernel = topk::require_kernel({}, call.target);
  if (checked.tiles == 0) return;
  MaximaProblem problem = checked;
  problem.alarm = call.alarm;
  const int size = problem.block_size.value;
  if (kernel.sm == 90 && size >= 32 && hopper::kStepKeys % size == 0)
    return launch_on_hopper(problem, kernel, call);
  const int teams = ceil_div(problem.tiles, kWarps);
  problem.splits = Divisor::of(
      clamp(kWantedBlocksPerSm * call.target.multiprocessors / teams, 1, greater(problem.blocks, 1)));
  driver::launch(kernel, {unsigned(teams * problem.splits.value), kThreads, 0, "_block_maxima"}, &problem,
                 call);
}

LogitMaximaProblem check_logit_maxima(const declared::LogitMaxima& in) {
  constexpr int kBlocksPerThread = 4;
  const RowMaxima maxima = topk::maxima_of(in, in.out, in.size.columns);
  const int64_t blocks = maxima.blocks;
  const int64_t parts = greater<int64_t>(ceil_div<int64_t>(blocks, kThreads * kBlocksPerThread), 1);
  require(blocks <= kMostCount && parts * in.size.rows <= kMostCount,
          "out must have fewer rows or blocks, got shape ", in.out.shape(), kLimit);
  return {topk::scores_of(in), maxima, Divisor::of(int(parts))};
}

Plan plan_logit_maxima(const LogitMaximaProblem& problem, const Target& target) {
  return single_launch(topk::require_kernel({}, target), problem.scores.rows > 0);
}

void launch_logit_maxima(const LogitMaximaProblem& problem, const Call& call) {
  const Kernel& kernel = topk::require_kernel({}, call.target);
  driver::launch(kernel, {unsigned(problem.scores.rows * problem.parts.value), kThreads, 0, "_logit_maxima"},
                 &problem, call);
}

ExpandProblem check_expand(const declared::ExpandGroups& in) {
  const int64_t places = (in.size.k + 1) * in.ratio - 1;
  require(in.size.places == places, "out must have ", places, " places in a row, got ", in.size.places);
  require(places <= kMostCount, "out must have at most ", kMostCount, " places in a row, got ", places,
          kLimit);
  ExpandProblem problem{};
  problem.groups = in.chosen.table();
  problem.lengths = in.lengths.data<int32_t>();
  problem.out = in.out.data<int32_t>();
  problem.out_stride = in.out.stride(0);
  problem.rows = in.size.rows;
  problem.k = in.size.k;
  problem.places = int(places);
  problem.ratio = Divisor::of(in.ratio);
  problem.pages = topk::pages_of(in);
  return problem;
}

Plan plan_expand(const ExpandProblem& problem, const Target& target) {
  return single_launch(topk::require_kernel({}, target), problem.rows > 0);
}

void launch_expand(const ExpandProblem& checked, const Call& call) {
  const Kernel& kernel = topk::require_kernel({}, call.target);
  if (checked.rows == 0) return;
  ExpandProblem problem = checked;
  problem.alarm = call.alarm;
  driver::launch(kernel, {unsigned(problem.rows), kThreads, 0, "_expand"}, &problem, call);
}

}  // namespace
}  // namespace attngen::key_blocks

ATTNGEN_ENTRIES(block_maxima, key_blocks::check_maxima, key_blocks::plan_maxima, key_blocks::launch_maxima)
ATTNGEN_ENTRIES(logit_maxima, key_blocks::check_logit_maxima, key_blocks::plan_logit_maxima,
                key_blocks::launch_logit_maxima)
ATTNGEN_ENTRIES(expand_groups, key_blocks::check_expand, key_blocks::plan_expand, key_blocks::launch_expand)
