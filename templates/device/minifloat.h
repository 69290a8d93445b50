// The 8- and 4-bit float formats, in plain arithmetic: SM80 has no instruction for them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "device/arithmetic.h"
#include "device/options.h"

namespace attngen {

template <class To, class From>
HOST_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A small float's bits, moved to the same places of a wider one, differ from its value by a power of two.
// These constants do that to two sign-extended bytes. As operands, they let one kernel read either FP8.
struct Fp8Widening {
  uint32_t shifter, mask, factors;  // value = (bytes * shifter & mask) * factors
};

template <int kExponentBits, int kMantissaBits, int kLargestValue>
struct Minifloat {
  static constexpr float kLargest = kLargestValue;
  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  // The float32 exponent field of the smallest normal number.
  static constexpr uint32_t kLowestExponent = 129 - (1 << (kExponentBits - 1));

  // Rounds to nearest even, and saturates. NaN becomes the largest code, which in FP8 is NaN.
  HOST_DEVICE static uint32_t encode(float x) {
    const float magnitude = fminf(fabsf(x), kLargest);
    const uint32_t exponent = greater(bit_cast<uint32_t>(magnitude) >> 23, kLowestExponent);
    // The last place of `shifter` is the format's last place at this exponent, so adding it rounds.
    const uint32_t shifter = (exponent + kDroppedBits) << 23;
    const uint32_t units = bit_cast<uint32_t>(magnitude + bit_cast<float>(shifter)) - shifter;
    const uint32_t code = units + ((exponent - kLowestExponent) << kMantissaBits);
    return (x != x ? (1u << kSignShift) - 1 : code) | bit_cast<uint32_t>(x) >> 31 << kSignShift;
  }

  // For finite codes.
  HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t sign = code >> kSignShift << 31, rest = code & ((1u << kSignShift) - 1);
    return bit_cast<float>(sign | rest << kDroppedBits) * bit_cast<float>((126 + kLowestExponent) << 23);
  }

  // For finite codes, to fp16 or bf16.
  HOST_DEVICE static constexpr Fp8Widening widening(Dtype wide) {
    constexpr uint32_t kBoth = 0x10001, kBias = (1 << (kExponentBits - 1)) - 1;
    const uint32_t mantissa_bits = wide == Dtype::fp16 ? 10 : 7, bias = wide == Dtype::fp16 ? 15 : 127;
    const uint32_t shifter = 1 << (mantissa_bits - kMantissaBits);
    return {shifter, (0x8000 | 0x7f * shifter) * kBoth, ((2 * bias - kBias) << mantissa_bits) * kBoth};
  }
};

using E4m3 = Minifloat<4, 3, 448>;
using E5m2 = Minifloat<5, 2, 57344>;
using E2m1 = Minifloat<2, 1, 6>;

// E2m1::encode of eight values, the first in the lowest nibble, in fewer instructions. The code of a
// magnitude m is min(2 m, m + 2, m / 2 + 4, 7), rounded.
HOST_DEVICE uint32_t pack_e2m1(const float (&values)[8]) {
  constexpr float kWhole = 0x1p23f;  // adding it rounds to a whole number, which the low bits then hold
  uint32_t magnitudes = 0, signs = 0;
  UNROLL
  for (int i = 7; i >= 0; --i) {
    const float m = fabsf(values[i]);
    const float code =
        fminf(fminf(fmaf(m, 2, kWhole), m + (kWhole + 2)), fminf(fmaf(m, .5f, kWhole + 4), kWhole + 7));
    magnitudes = magnitudes * 16 + (bit_cast<uint32_t>(code) - bit_cast<uint32_t>(kWhole));
    signs = signs << 4 | bit_cast<uint32_t>(values[i]) >> 28;
  }
  return magnitudes | (signs & 0x88888888);
}

constexpr int kFp4BlockChannels = 16;  // NVFP4 channels that share one e4m3 scale

}  // namespace attngen
