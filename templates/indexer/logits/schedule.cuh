// Cuts the tiles of a paged call into runs of equal cost. It is one block, whose threads each sum some rows.
#pragma once

#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/logits/problem.h"

namespace attngen::indexer {

constexpr int kSetupSteps = 2;  // what a tile costs before its first key

DEVICE int cost_of(const Sequences& queries, int row) {
  if (!queries.starts_tile(row)) return 0;
  int longest = 0;
  NO_UNROLL
  for (int i = queries.rows_of_tile(row) - 1; i >= 0; --i)
    longest = greater(longest, queries.length(row + i));
  return kSetupSteps + ceil_div(longest, kStepKeys);
}

DEVICE void write_schedule(const ScheduleProblem& problem) {
  auto& [warp_costs, costs_before] = ptx::shared_storage<ScheduleStorage>();
  const Sequences& queries = problem.queries;
  const int thread = threadIdx.x, rows_each = ceil_div(queries.rows, kScheduleThreads);

  int64_t own = 0;
  NO_UNROLL
  for (int row = thread * rows_each; row < lesser((thread + 1) * rows_each, queries.rows); ++row)
    own += cost_of(queries, row);
  const int64_t through_own = ptx::inclusive_sum(own);
  if (ptx::lane() == 31) warp_costs[thread / 32] = through_own;
  __syncthreads();
  int64_t total = 0;
  UNROLL
  for (int warp = 0; warp < kScheduleThreads / 32; ++warp) {
    if (warp == thread / 32) costs_before[thread] = total + through_own - own;
    total += warp_costs[warp];
  }
  __syncthreads();

  for (int block = thread; block <= problem.blocks; block += kScheduleThreads) {
    const int64_t mark = total * block / problem.blocks;
    int owner = 0;
    UNROLL
    for (int step = kScheduleThreads / 2; step > 0; step /= 2)
      if (costs_before[owner + step] <= mark) owner += step;
    int row = lesser(owner * rows_each, queries.rows);
    int64_t rest = mark - costs_before[owner];
    NO_UNROLL
    for (; row < queries.rows; ++row) {
      const int cost = cost_of(queries, row);
      if (rest < cost) break;
      rest -= cost;
    }
    problem.boundaries[block] = {row, greater(int(rest) - kSetupSteps, 0)};
  }
}

}  // namespace attngen::indexer
