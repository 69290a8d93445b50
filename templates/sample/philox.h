// Philox4x32-10, the counter-based generator of Salmon et al. (2011).
#pragma once

#include <cstdint>

#include "common/chunk.h"
#include "common/macros.h"

namespace attngen::sample {

// `low` and `high` are the halves of the counter.
HOST_DEVICE Chunk philox(uint64_t key, uint64_t low, uint64_t high) {
  uint32_t k0 = key, k1 = key >> 32, a = low, b = low >> 32, c = high, d = high >> 32;
  UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * a, second = uint64_t{0xCD9E8D57} * c;
    a = uint32_t(second >> 32) ^ b ^ k0;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ k1;
    d = uint32_t(first);
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return {{a, b, c, d}};
}

}  // namespace attngen::sample
