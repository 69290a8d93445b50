// What the checks of merge and of its backward pass share.
#pragma once

#include <algorithm>
#include <climits>

#include "attention/merge/problem.h"
#include "host/tensor.h"

namespace attngen::merge {

inline Format format_of(const Tensor& out) {
  out.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP32});
  if (out.dtype() == ATTNGEN_FP32) return Format::fp32;
  return out.dtype() == ATTNGEN_FP16 ? Format::fp16 : Format::bf16;
}

// The shape of one result, and the ways to read a tensor that holds one or a stack of them.
struct Geometry {
  Shape row_shape;  // [tokens, heads] or [batch, tokens, heads]
  int dim;
  bool has_stats;

  Result check(const Tensor& out, const Tensor& softmax, bool is_stack) const {
    const Format format = format_of(out);
    Shape shape = is_stack ? Shape{out.ndim() ? out.size(0) : 1} : Shape{};
    for (int axis = 0; axis < row_shape.ndim; ++axis) shape = shape.with({row_shape.sizes[axis]});
    out.require_shape(shape.with({dim}), "[..., heads, dim]").require_rows();
    softmax.require_dtype({ATTNGEN_FP32})
        .require_shape(has_stats ? shape.with({2}) : shape, has_stats ? "[..., heads, 2]" : "[..., heads]");

    Result result{format, rows_of(out, is_stack), rows_of(softmax, is_stack), 0, 0, 0, 1};
    if (has_stats) result.sum_offset = softmax.byte_stride(-1);
    if (is_stack) {
      result.parts = out.size(0);
      require(result.parts > 0, out.name(), " must have at least one part, got none");
      result.out_part_stride = out.byte_stride(0);
      result.softmax_part_stride = softmax.byte_stride(0);
    }
    return result;
  }

  Rows rows_of(const Tensor& tensor, bool is_stack) const {
    const int head_axis = is_stack + row_shape.ndim - 1;
    return {tensor.data(), row_shape.ndim == 3 ? tensor.byte_stride(head_axis - 2) : 0,
            tensor.byte_stride(head_axis - 1), tensor.byte_stride(head_axis)};
  }
};

inline void check_count(int count) {
  require(0 < count && count <= kMaxTensors, "count must be from 1 to ", kMaxTensors, ", got ", count,
          ": stack further parts in one tensor");
}

// `out` is shaped as one part, and as a tensor that is written.
inline void check_rows(const Tensor& out, Parts& problem) {
  const int dim = out.size(-1);
  require(dim > 0 && dim % Chunk::kChannels == 0,
          "outs must have a head size that is a positive multiple of ", Chunk::kChannels, ", got ", dim,
          kLimit);
  // Being writable, that has fewer elements than an int64 can count.
  const int64_t rows =
      out.empty() ? 0 : int64_t{out.ndim() == 3 ? 1 : out.size(0)} * out.size(-3) * out.size(-2);
  require(rows <= INT_MAX, out.name(), " must have under 2^31 rows, got ", rows, kLimit);
  problem.rows = int(rows);
  problem.tokens = Divisor::of(std::max(out.size(-3), 1));
  problem.heads = Divisor::of(std::max(out.size(-2), 1));
  problem.chunks = dim / Chunk::kChannels;
  while ((1 << problem.lane_bits) < std::min(problem.chunks, kWarpLanes)) ++problem.lane_bits;
}

inline unsigned block_count(const Parts& parts) {
  return ceil_div<int64_t>(int64_t{parts.rows} << parts.lane_bits, kThreads);
}

}  // namespace attngen::merge
