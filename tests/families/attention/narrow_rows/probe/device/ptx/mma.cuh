// ldmatrix and mma.m16n8k16, with the fragments that the PTX manual gives them.
#pragma once

#include <array>

#include "device/ptx/numbers.cuh"

namespace attngen::ptx {

inline void load_matrices(uint32_t (&x)[4], uint32_t address, bool transposes = false) {
  const int group = model::lane / 4, first = model::lane % 4 * 2;
  model::exchange(address, [&](const uint32_t* rows) {
    for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
      const auto at = [&](int row, int column) -> uint32_t {
        return model::load<uint16_t>(transposes ? rows[column] + 2 * row : rows[row] + 2 * column);
      };
      x[matrix] = at(group, first) | at(group, first + 1) << 16;
      uint32_t banks = 0;
      for (int row = 0; row < 8; ++row) banks |= 15u << rows[row] / 4 % 32;
      if (model::lane == 0 && ~banks) model::has_bank_conflict = true;
    }
  });
}

inline void load_matrices_transposed(uint32_t (&x)[4], uint32_t address) { load_matrices(x, address, true); }

template <Dtype kDtype>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  model::exchange(std::array{a[0], a[1], a[2], a[3], b0, b1}, [&](const auto* lanes) {
    for (int i = 0; i < 4; ++i) {
      const int group = model::lane / 4, column = model::lane % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) {
        d[i] += half_of<kDtype>(lanes[4 * group + k % 8 / 2][i / 2 + k / 8 * 2], k % 2) *
                half_of<kDtype>(lanes[4 * column + k % 8 / 2][4 + k / 8], k % 2);
      }
    }
  });
}

}  // namespace attngen::ptx
