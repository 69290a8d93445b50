// The encodings that Blackwell's matrix product takes.
#pragma once

#include <cstdint>

#include "device/options.h"

namespace attngen::ptx::tcgen05 {

constexpr int kRows = 128;  // of tensor memory, where the PTX manual calls them lanes, and of every product

// A place in tensor memory, whose cells have 32 bits.
HOST_DEVICE constexpr uint32_t cell(uint32_t row, uint32_t column) { return row << 16 | column; }

// An operand in shared memory with the 128-byte swizzle and 1024 bytes between groups of eight rows.
// `slab_bytes` matters only where one instruction spans slabs: for an operand that is transposed.
HOST_DEVICE constexpr uint64_t shared_operand(uint32_t address, uint32_t slab_bytes = 16) {
  constexpr uint64_t kVersion = 1, kSwizzle128 = 2, kGroupBytes = 1024;
  return (address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16 | kGroupBytes >> 4 << 32 | kVersion << 46 |
         kSwizzle128 << 61;
}

// A product of kRows rows and `columns` columns, summed in float32. If `b_transposed`, b's rows in memory
// run along the sum.
HOST_DEVICE constexpr uint32_t instruction(Dtype dtype, uint32_t columns, bool b_transposed) {
  const uint32_t format = dtype == Dtype::bf16;  // fp16 and e4m3 are each format 0 of their kind
  return 1 << 4 | format << 7 | format << 10 | uint32_t{b_transposed} << 16 | columns >> 3 << 17 |
         kRows >> 4 << 24;
}

}  // namespace attngen::ptx::tcgen05
