// cp.async and TMA. A copy lands when its thread waits for it, or else when no warp can go on without it.
#pragma once

#include <cstdint>

namespace emulator {

// What the emulated driver keeps in a CUtensorMap.
struct TensorMap {
  static constexpr uint32_t kSignature = 0x70616d74;

  uint32_t signature;
  uint8_t rank, element_bytes, swizzle_bytes;
  uintptr_t base;
  uint64_t sizes[5], byte_strides[5];
  uint16_t box[5];
};

// Permutes the 16-byte chunks of each row of `swizzle_bytes`, by the address itself.
inline uint32_t swizzled(uint32_t address, uint32_t swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

void reset_copies();
bool land_a_copy();
void check_stores_at_exit();

}  // namespace emulator
