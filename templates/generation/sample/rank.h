// The order of a row's tokens: by logit, and among equals by lower id.
#pragma once

#include <cstdint>
#include <cstring>

#include "device/macros.h"

namespace attngen::sample {

// A float as an integer of the same order. -0 lies below 0, and the canonical NaN above all.
using Level = uint32_t;

HOST_DEVICE Level level_of(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits ^ ((bits >> 31) | 0x80000000u);
}

HOST_DEVICE float value_of(Level level) {
  const uint32_t bits = level ^ (~(int32_t(level) >> 31) | 0x80000000u);
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// A token with its level. The greater rank comes first, and no two are equal.
using Rank = uint64_t;

constexpr Rank kLowestFinite = Rank{0x00800000} << 32;

HOST_DEVICE Rank rank_of(Level level, uint32_t token) { return Rank{level} << 32 | ~token; }
HOST_DEVICE uint32_t token_of(Rank rank) { return ~uint32_t(rank); }
HOST_DEVICE float logit_of(Rank rank) { return value_of(rank >> 32); }

// Whether the token's rank is at least `floor`, without making that rank.
HOST_DEVICE bool reaches(float logit, uint32_t token, Rank floor) {
  return (logit > logit_of(floor)) | ((logit == logit_of(floor)) & (token <= token_of(floor)));  // no branch
}

}  // namespace attngen::sample
