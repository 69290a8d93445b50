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
      if (own_row >= problem.a.rows || column >= problem.b.rows) continue;
      char* out = problem.out + own_row * problem.out_row_bytes;
      if (problem.is_float32) {
        write_two<float>(problem, out, column, float2{values[i], values[i + 1]});
      } else {
        const uint32_t pair = bf16_pair(i);
        write_two<uint16_t>(problem, out, column, ushort2{uint16_t(pair), uint16_t(pair >> 16)});
      }
    }
  }

 private:
  DEVICE static int column_of(int i) { return i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2; }

  template <class Element, class Pair>
  DEVICE static void write_two(const Problem& problem, char* row, int column, Pair pair) {
    Element* out = reinterpret_cast<Element*>(row);
    if (problem.writes_pairs) {
      *reinterpret_cast<Pair*>(out + problem.heads.place(column)) = pair;
    } else {
      out[problem.heads.place(column)] = pair.x;
      if (column + 1 < problem.b.rows) out[problem.heads.place(column + 1)] = pair.y;
    }
  }
};

}  // namespace attngen::gapped_gemm
