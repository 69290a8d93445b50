// Joins partial attention results. Each lane of a row works out the row's weights for itself.
#pragma once

#include "attention/merge/rows.cuh"

namespace attngen::merge {

// A chunk of a batch's keys leaves most rows of a running result as they are.
DEVICE bool stays(const Problem& problem, const Row& row) {
  return problem.accumulates && softmax_of(problem, problem.partial[1], row).is_empty() &&
         softmax_of(problem, problem.merged, row).sum > 0;
}

DEVICE Part join_parts(const Problem& problem, const Row& row, int chunk) {
  Part merged;
  for_each_part(problem, [&](int tensor, int index) {
    const Result& stack = problem.partial[tensor];
    Part part = softmax_of(problem, stack, row, index);
    part.out = load(stack.format, row.out_in(stack, index), chunk);
    merged = merged.joined(part);
  });
  return merged;
}

DEVICE void run(const Problem& problem) {
  const Row row(problem);
  const bool changes = row.exists && !stays(problem, row);
  Part merged;
  for (int chunk = row.lane; changes && chunk < problem.chunks; chunk += row.lanes) {
    merged = join_parts(problem, row, chunk);
    store(problem.merged.format, row.out_in(problem.merged), chunk, merged.out);
  }
  __syncwarp();  // the merged softmax may overwrite a part's, which the row's other lanes have now read
  if (!changes || row.lane != 0) return;
  char* softmax = row.softmax_in(problem.merged);
  number_at(softmax) = problem.has_stats && !isnan(merged.sum) ? merged.max : merged.max + logf(merged.sum);
  if (problem.has_stats) number_at(softmax + problem.merged.sum_offset) = merged.sum;
}

}  // namespace attngen::merge
