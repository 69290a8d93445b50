// Where the model finds things, as the PTX manual lays them out. It shares no code with the kernels'
// encoders.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen::ptx::tcgen05::model {

HOST_DEVICE constexpr uint32_t bits(uint64_t word, int first, int count) {
  return word >> first & ((uint64_t{1} << count) - 1);
}

struct Instruction {
  uint32_t d_format, a_format, b_format, a_transposed, b_transposed, columns, rows;
  bool has_other_bits;

  HOST_DEVICE constexpr explicit Instruction(uint32_t word)
      : d_format(bits(word, 4, 2)),
        a_format(bits(word, 7, 3)),
        b_format(bits(word, 10, 3)),
        a_transposed(bits(word, 15, 1)),
        b_transposed(bits(word, 16, 1)),
        columns(8 * bits(word, 17, 6)),
        rows(16 * bits(word, 24, 5)),
        has_other_bits(word & 0xe080604f) {}
};

struct SharedOperand {
  uint32_t start, leading_bytes, stride_bytes, version, swizzle;
  bool has_other_bits;

  HOST_DEVICE constexpr explicit SharedOperand(uint64_t word)
      : start(16 * bits(word, 0, 14)),
        leading_bytes(16 * bits(word, 16, 14)),
        stride_bytes(16 * bits(word, 32, 14)),
        version(bits(word, 46, 3)),
        swizzle(bits(word, 61, 3)),
        has_other_bits(word & 0x1ffe0000c000c000) {}

  // Of the element in row or column `index`, at `depth` along the sum. With the 128-byte swizzle.
  HOST_DEVICE constexpr uint32_t address(uint32_t index, uint32_t depth, uint32_t element_bytes,
                                         bool transposed) const {
    const uint32_t line = transposed ? depth : index, byte = (transposed ? index : depth) * element_bytes;
    const uint32_t plain =
        start + line / 8 * stride_bytes + line % 8 * 128 + byte / 128 * leading_bytes + byte % 128;
    return plain ^ bits(plain, 7, 3) << 4;
  }
};

// The cell, from a load's or store's address, that a thread's register holds.
struct Cell {
  int row, column;
};

HOST_DEVICE constexpr Cell cell_16x256b(int thread, int index) {
  return {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}
HOST_DEVICE constexpr Cell cell_16x128b(int thread, int index) {
  return {thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
}

}  // namespace attngen::ptx::tcgen05::model
