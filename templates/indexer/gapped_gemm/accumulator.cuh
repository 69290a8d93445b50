// A band of D, which is scaled and summed in float32.
#pragma once

#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/gapped_gemm/problem.h"

namespace attngen::gapped_gemm {

constexpr int kBandRows = 16;

// The scales of this lane's two rows.
DEVICE float2 row_scales(const Operand& a, int first_row, int k_block) {
  const int row = first_row + ptx::lane() / 4;
  return {__ldg(a.scale(lesser(row, a.rows - 1), k_block)),
          __ldg(a.scale(lesser(row + 8, a.rows - 1), k_block))};
}

template <class Element, class Pair>
DEVICE void write_elements(const Problem& problem, int row, int column, Pair pair) {
  Element* out = reinterpret_cast<Element*>(problem.out + row * problem.out_row_bytes);
  if (problem.writes_pairs) {
    *reinterpret_cast<Pair*>(out + problem.heads.place(column)) = pair;
  } else {
    out[problem.heads.place(column)] = pair.x;
    if (column + 1 < problem.b.rows) out[problem.heads.place(column + 1)] = pair.y;
  }
}

// Two columns of a row of D, from an even one on, as far as they exist.
DEVICE void write_pair(const Problem& problem, int row, int column, float2 values) {
  if (column >= problem.b.rows) return;
  if (problem.is_float32) return write_elements<float>(problem, row, column, values);
  const uint32_t pair = ptx::pack<Dtype::bf16>(values.x, values.y);
  write_elements<uint16_t>(problem, row, column, ushort2{uint16_t(pair), uint16_t(pair >> 16)});
}

// Laid out as fragment.h says.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;

  float values[kSize] = {};

  DEVICE void add(const float (&product)[kSize], float2 rows, float scale) {
    const float scales[] = {rows.x * scale, rows.y * scale};
    UNROLL
    for (int i = 0; i < kSize; ++i) values[i] = fmaf(product[i], scales[i / 2 % 2], values[i]);
  }

  template <class ScaleOfColumn>
  DEVICE void add_by_column(const float (&product)[kSize], float2 rows, ScaleOfColumn scale_of) {
    UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] = fmaf(product[i], (i & 2 ? rows.y : rows.x) * scale_of(column_of(i)), values[i]);
    }
  }

  DEVICE uint32_t bf16_pair(int i) const { return ptx::pack<Dtype::bf16>(values[i], values[i + 1]); }

  // Straight from registers, which serves any heads and alignment.
  DEVICE void write(const Problem& problem, int first_row, int first_column) const {
    const int row = first_row + ptx::lane() / 4;
    UNROLL
    for (int i = 0; i < kSize; i += 2) {
      const int own_row = row + (i & 2) * 4, column = first_column + column_of(i);
      if (own_row < problem.a.rows) write_pair(problem, own_row, column, {values[i], values[i + 1]});
    }
  }

 private:
  DEVICE static int column_of(int i) { return i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2; }
};

}  // namespace attngen::gapped_gemm
