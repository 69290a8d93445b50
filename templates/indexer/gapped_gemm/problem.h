// One checked matrix product, as its kernels receive it. The inner dimension is cut into k-blocks of kBlock:
//   D = sum over k-blocks of  a_scale * b_scale * A Bᵀ
// D's columns are written in heads, with a gap in each.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace attngen::gapped_gemm {

constexpr int kBlock = 128;  // the channels that share a scale, and the columns of a tile

// FP8 rows with their scales.
struct Operand {
  const char* values;
  int64_t row_bytes;
  int rows;
  const float* scales;
  int64_t scale_row_stride, scale_block_stride;

  HOST_DEVICE const float* scale(int row, int block) const {
    return scales + row * scale_row_stride + block * scale_block_stride;
  }
};

struct Heads {
  Divisor width;  // left + right
  int right, gap;

  // Where a column of the product lies in the output.
  HOST_DEVICE constexpr int place(int column) const { return column + gap * width.quotient(column + right); }
  HOST_DEVICE constexpr bool splits_at_multiples_of(int columns) const {
    return gap == 0 || (width.value % columns == 0 && right % columns == 0);
  }
};

struct Problem {
  Operand a, b;
  int depth, blocks;       // channels, and blocks of them
  bool has_column_scales;  // b has a scale for each row, not for each 128
  Heads heads;
  char* out;
  int64_t out_row_bytes;
  int out_columns;
  bool is_float32;
  bool writes_pairs;  // columns 2i and 2i + 1 always make one aligned store
};

namespace portable {

constexpr int kThreads = 256, kTileRows = 128;

}  // namespace portable
}  // namespace attngen::gapped_gemm
