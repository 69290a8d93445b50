// Philox4x32-10, the counter-based generator of Salmon et al. (2011).
#pragma once

#include <cstdint>

#include "device/chunk.h"
#include "device/macros.h"

namespace attngen::sample {

// The low and the high word of a * b.
HOST_DEVICE void multiply(uint32_t a, uint32_t b, uint32_t& low, uint32_t& high) {
#ifdef __CUDA_ARCH__
  asm("{.reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide;}"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
#else
  low = a * b, high = uint64_t{a} * b >> 32;
#endif
}

// `low` and `high` are the halves of the counter.
HOST_DEVICE Chunk philox(uint64_t key, uint64_t low, uint64_t high) {
  uint32_t k0 = key, k1 = key >> 32, a = low, b = low >> 32, c = high, d = high >> 32;
  UNROLL
  for (int round = 0; round < 10; ++round) {
    uint32_t low_a, high_a, low_c, high_c;
    multiply(a, 0xD2511F53, low_a, high_a);
    multiply(c, 0xCD9E8D57, low_c, high_c);
    a = high_c ^ b ^ k0, b = low_c, c = high_a ^ d ^ k1, d = low_a;
    k0 += 0x9E3779B9, k1 += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

}  // namespace attngen::sample
