// Floats as unsigned integers of the same order, for radix selection and for the warp's integer maximum.
#pragma once

#include "device/minifloat.h"

namespace attngen {

// -0 lies below 0, and the canonical NaN above all.
using OrderedBits = uint32_t;

constexpr OrderedBits kLowestFiniteBits = 0x00800000;  // those of -FLT_MAX

HOST_DEVICE OrderedBits to_ordered(float value) {
  const int32_t bits = bit_cast<int32_t>(value);
  return bits ^ (bits >> 31 | 0x80000000u);
}

HOST_DEVICE float from_ordered(OrderedBits bits) {
  return bit_cast<float>(bits ^ (~(int32_t(bits) >> 31) | 0x80000000u));
}

}  // namespace attngen
