// Joins partial attention results. Each lane of a row works out the row's weights for itself.
#pragma once

#include <cfloat>

#include "attention/merge/problem.h"
#include "device/channels.cuh"

namespace attngen::merge {

// Eight channels of a row's output, normalised, with its softmax. An LSE is a maximum whose sum is 1.
// The sum is 0 if the part saw no key, and NaN if it is spoilt.
struct Part {
  float max = -INFINITY, sum = 0;
  Channels out{};

  DEVICE bool is_empty() const { return sum == 0; }

  // An empty part's output may hold anything, NaN included.
  DEVICE Part joined(const Part& other) const {
    Part joint{fmaxf(max, other.max)};
    const float own_sum = sum_under(joint.max), other_sum = other.sum_under(joint.max);
    joint.sum = own_sum + other_sum <= FLT_MAX ? own_sum + other_sum : NAN;
    const float own_share = own_sum / joint.sum, other_share = other_sum / joint.sum;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      joint.out.values[i] = own_share * out.values[i] + other_share * other.out.values[i];
    }
    return other.is_empty() ? *this : joint;
  }

  // Two infinite maxima count as equal.
  DEVICE float sum_under(float higher) const { return sum * expf(max == higher ? 0.f : max - higher); }
};

DEVICE Channels load(Format format, const char* row, int chunk) {
  if (format == Format::fp32) return reinterpret_cast<const Channels*>(row)[chunk];
  const Chunk stored = reinterpret_cast<const Chunk*>(row)[chunk];
  return format == Format::fp16 ? Channels::from<Dtype::fp16>(stored) : Channels::from<Dtype::bf16>(stored);
}

DEVICE void store(Format format, char* row, int chunk, const Channels& channels) {
  if (format == Format::fp32) {
    reinterpret_cast<Channels*>(row)[chunk] = channels;
  } else {
    reinterpret_cast<Chunk*>(row)[chunk] =
        format == Format::fp16 ? channels.to_chunk<Dtype::fp16>() : channels.to_chunk<Dtype::bf16>();
  }
}

struct Row {
  int outer, token, head;

  DEVICE char* in(const Rows& rows) const { return rows.at(outer, token, head); }
};

DEVICE float& number_at(char* address) { return *reinterpret_cast<float*>(address); }

DEVICE Part softmax_of(const Problem& problem, const Result& stack, Row row, int index = 0) {
  char* softmax = row.in(stack.softmax) + index * stack.softmax_part_stride;
  const float max = number_at(softmax), sum = problem.has_stats ? number_at(softmax + stack.sum_offset) : 1.f;
  // Other libraries mark a row without keys by an LSE of +inf.
  const bool saw_no_key = max == -INFINITY || (max == INFINITY && !problem.has_stats);
  const bool is_spoilt = isnan(max) || !(0 <= sum && sum <= FLT_MAX);
  return {max, is_spoilt ? NAN : saw_no_key ? 0.f : sum};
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
