#include "../kernel/numbers.h"

#include <algorithm>

namespace emulator {
namespace {

using Halves = short __attribute__((vector_size(16)));

struct FloatLayout {
  int mantissa_bits, bias;
  uint32_t largest_code;
};

constexpr FloatLayout kLayouts[] = {{10, 15, 0x7bff}, {7, 127, 0x7f7f}, {3, 7, 0x7e}, {2, 15, 0x7b}};

// From a double, so that a fused product is rounded once.
uint32_t round_to(Format format, double value, bool saturates) {
  const auto [mantissa_bits, bias, largest_code] = kLayouts[int(format)];
  const uint32_t sign_bit = 1u << (bits_of(format) - 1);
  if (value != value) return sign_bit - 1;
  const double magnitude = std::min(__builtin_fabs(value), 0x1p200);
  const int exponent = std::max(int(bits_as<uint64_t>(magnitude) >> 52) - 1023, 1 - bias);
  const uint32_t units =
      __builtin_rint(magnitude * bits_as<double>(uint64_t(1023 + mantissa_bits - exponent) << 52));
  const uint32_t code = units + ((exponent + bias - 1) << mantissa_bits);
  return std::min(code, largest_code + !saturates) | (__builtin_signbit(value) ? sign_bit : 0);
}

}  // namespace

float decode(Format format, uint32_t code) {
  switch (format) {
    case Format::f16:
      return __builtin_ia32_vcvtph2ps(Halves{short(code)})[0];
    case Format::bf16:
      return bits_as<float>(code << 16);
    case Format::e5m2:
      return decode(Format::f16, code << 8);
    case Format::e4m3:
      return (code & 0x7f) == 0x7f ? kCanonicalNan
                                   : 256 * decode(Format::f16, (code & 0x80) << 8 | (code & 0x7f) << 7);
    default:
      return int8_t(code);
  }
}

uint32_t encode(Format format, float value, bool saturates) { return round_to(format, value, saturates); }

uint32_t fma_pairs(Format format, uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const double product = double(decode(format, a >> shift)) * decode(format, b >> shift);
    return round_to(format, product + decode(format, c >> shift), false) << shift;
  };
  return half(0) | half(16);
}

uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t{b} << 32 | a) >> selector % 8 * 8;
    result |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

}  // namespace emulator
