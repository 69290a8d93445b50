// One of the three tensors of a checked sage_quantize call, as the kernels receive it.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/chunk.h"
#include "common/views.h"

namespace attngen::sage_quantize {

constexpr int kThreads = 256;
constexpr int kMaxHeadDim = 256;
constexpr int kMaxTokens = 1 << 29;

struct Span {
  int begin, end;
};

// Which tokens along a tensor's token axis are in use. Wrong lengths stay inside the tensor.
struct Sequences {
  int batch, tokens;
  const int32_t *offsets, *starts, *lengths;

  HOST_DEVICE Span used_by(int sequence) const {
    const int end = offsets ? clamp(offsets[sequence + 1], 0, tokens) : tokens;
    int begin = offsets ? clamp(offsets[sequence], 0, end) : 0;
    if (starts) begin += clamp(starts[sequence], 0, end - begin);
    return {begin, lengths ? begin + clamp(lengths[sequence], 0, end - begin) : end};
  }

  // Of ragged sequences: how many end at or before `token`.
  HOST_DEVICE int count_before(int token) const {
    int low = 0, high = batch;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      offsets[middle + 1] <= token ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// Floats by (sequence, head, column), with contiguous rows. Strides count elements.
struct Table {
  float* data;
  int64_t outer_stride, head_stride;

  HOST_DEVICE float* row(int outer, int head) const {
    return data + outer * outer_stride + head * head_stride;
  }
};

// With `token_scales`, each block has a scale, and `by_channel` holds means, if anything. Without them,
// `by_channel` holds the scales.
struct Job {
  Rows x, out;
  bool is_fp16, to_int8;
  Sequences sequences;
  int heads, dim;
  int lane_bits;  // log2 of the threads that share a row, a chunk each
  int block_tokens, blocks;
  Table token_scales, by_channel;

  // `by_channel` is first worked out over this many parts of each sequence.
  int parts;
  float* partial;  // [batch, heads, parts, dim]
};

}  // namespace attngen::sage_quantize
