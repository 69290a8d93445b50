// Joins partial attention results. Each lane of a row works out the row's weights for itself.
#pragma once

#include "attention/merge/part.cuh"

namespace attngen::merge {

struct Row {
  int outer, token, head;

  DEVICE char* in(const Rows& rows) const { return rows.at(outer, token, head); }
};

DEVICE float& number_at(char* address) { return *reinterpret_cast<float*>(address); }

DEVICE Part softmax_of(const Problem& problem, const Result& stack, Row row, int index = 0) {
  char* softmax = row.in(stack.softmax) + index * stack.softmax_part_stride;
  const float max = number_at(softmax), sum = problem.has_stats ? number_at(softmax + stack.sum_offset) : 1.f;
  // Other libraries mark a row without keys by an LSE of +inf.
  return Part::of(max, max == INFINITY && !problem.has_stats ? 0.f : sum);
}

// A chunk of a batch's keys leaves most rows of a running result as they are.
DEVICE bool stays(const Problem& problem, Row row) {
  return problem.accumulates && softmax_of(problem, problem.partial[1], row).is_empty() &&
         softmax_of(problem, problem.merged, row).sum > 0;
}

DEVICE Part join_parts(const Problem& problem, Row row, int chunk) {
  Part merged;
  NO_UNROLL
  for (int tensor = 0; tensor < problem.tensor_count; ++tensor) {
    const Result& stack = problem.partial[tensor];
    NO_UNROLL
    for (int index = 0; index < stack.parts; ++index) {
      Part part = softmax_of(problem, stack, row, index);
      part.out = load(stack.format, row.in(stack.out) + index * stack.out_part_stride, chunk);
      merged = merged.joined(part);
    }
  }
  return merged;
}

DEVICE void run(const Problem& problem) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int lanes = 1 << problem.lane_bits, lane = threadIdx.x & (lanes - 1);
  const bool exists = (thread >> problem.lane_bits) < problem.rows;
  const int index = exists ? int(thread >> problem.lane_bits) : 0, token = problem.heads.quotient(index);
  const Row row{problem.tokens.quotient(token), problem.tokens.remainder(token),
                problem.heads.remainder(index)};

  const bool changes = exists && !stays(problem, row);
  Part merged;
  for (int chunk = lane; changes && chunk < problem.chunks; chunk += lanes) {
    merged = join_parts(problem, row, chunk);
    store(problem.merged.format, row.in(problem.merged.out), chunk, merged.out);
  }
  __syncwarp();  // the merged softmax may overwrite a part's, which the row's other lanes have now read
  if (!changes || lane != 0) return;
  char* softmax = row.in(problem.merged.softmax);
  number_at(softmax) = problem.has_stats && !isnan(merged.sum) ? merged.max : merged.max + logf(merged.sum);
  if (problem.has_stats) number_at(softmax + problem.merged.sum_offset) = merged.sum;
}

}  // namespace attngen::merge
