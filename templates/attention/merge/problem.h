// Checked calls of merge and of its backward pass, as their kernels receive them.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"
#include "device/chunk.h"
#include "device/views.h"

namespace attngen::merge {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 6;  // at least: room for 80 registers
constexpr int kMaxTensors = 16;  // each of which may be a stack of any number of parts

enum class Format { fp16, bf16, fp32 };

// An output with its LSE or stats, or a stack of them. Strides are in bytes.
struct Result {
  Format format;
  Rows out, softmax;
  int64_t sum_offset;  // stats only: from a row's maximum to its sum
  int64_t out_part_stride, softmax_part_stride;
  int parts;
};

struct Parts {
  bool has_stats;
  int rows;  // (outer, token, head) triples
  Divisor tokens, heads;
  int chunks;     // groups of 8 channels in a row
  int lane_bits;  // log2 of the lanes that share a row, which all belong to one warp
  int tensor_count;
  Result partial[kMaxTensors];
};

struct Problem : Parts {
  bool accumulates;  // there are two parts, and the first is also the merged result
  Result merged;
};

// Each further result holds the gradients of an output and its LSE.
struct BackwardProblem : Parts {
  Result of_merged;  // its `softmax` may be absent
  Result of_partial[kMaxTensors];
};
static_assert(sizeof(BackwardProblem) <= 4096, "a kernel takes no more");

}  // namespace attngen::merge
