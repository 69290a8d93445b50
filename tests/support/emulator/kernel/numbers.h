// The arithmetic and conversions of PTX. Approximate instructions are exact here.
#pragma once

#include <cstdint>

#include "machine.h"

#define EMULATOR_INLINE inline __attribute__((always_inline))

namespace emulator {

template <class To, class From>
EMULATOR_INLINE To bits_as(From from) {
  if constexpr (sizeof(To) == sizeof(From)) {
    return __builtin_bit_cast(To, from);
  } else {
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
  }
}

template <class... Registers>
EMULATOR_INLINE Words words(Registers... registers) {
  return {{bits_as<uint32_t>(registers)...}};
}

template <class... Registers>
EMULATOR_INLINE void spread(Words value, Registers&... registers) {
  int index = 0;
  ((registers = bits_as<Registers>(value.at[index++])), ...);
}

template <class... Registers>
EMULATOR_INLINE Coordinates coordinates(uint64_t /* map */, Registers... registers) {
  return {{int(registers)...}};
}

float decode(Format format, uint32_t code);
uint32_t encode(Format format, float value, bool saturates = false);
uint32_t fma_pairs(Format format, uint32_t a, uint32_t b, uint32_t c);
uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector);

EMULATOR_INLINE int bits_of(Format format) {
  return format == Format::f16 || format == Format::bf16 ? 16 : 8;
}

EMULATOR_INLINE uint32_t encode_pair(Format format, float high, float low, bool saturates) {
  return encode(format, high, saturates) << bits_of(format) | encode(format, low, saturates);
}

EMULATOR_INLINE uint32_t widen_pair(Format format, uint32_t codes) {
  return encode_pair(Format::f16, decode(format, codes >> 8 & 0xff), decode(format, codes & 0xff), false);
}

EMULATOR_INLINE uint32_t narrow_pair(Format format, uint32_t pair) {
  return encode_pair(format, decode(Format::f16, pair >> 16), decode(Format::f16, pair & 0xffff), true);
}

EMULATOR_INLINE float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

EMULATOR_INLINE float approximate_ex2(float x) { return __builtin_exp2f(x); }
EMULATOR_INLINE float approximate_lg2(float x) { return __builtin_log2f(x); }
EMULATOR_INLINE float approximate_sqrt(float x) { return __builtin_sqrtf(x); }
EMULATOR_INLINE float approximate_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
EMULATOR_INLINE float approximate_rcp(float x) { return 1 / x; }
EMULATOR_INLINE float approximate_tanh(float x) { return __builtin_tanhf(x); }

constexpr float kCanonicalNan = __builtin_bit_cast(float, 0x7fffffff);
EMULATOR_INLINE float max_or_nan(float a, float b) {
  return a != a || b != b ? kCanonicalNan : a < b ? b : a;
}
EMULATOR_INLINE float min_or_nan(float a, float b) {
  return a != a || b != b ? kCanonicalNan : b < a ? b : a;
}

EMULATOR_INLINE float max_of_numbers(float a, float b) {
  return a != a || a < b || (a == b && __builtin_signbit(a)) ? b : a;
}
EMULATOR_INLINE float min_of_numbers(float a, float b) { return -max_of_numbers(-a, -b); }

// mov between a register and its halves.
template <class Whole, class Half>
EMULATOR_INLINE void split(Whole whole, Half& low, Half& high) {
  const uint64_t bits = bits_as<uint64_t>(whole);
  low = bits_as<Half>(bits), high = bits_as<Half>(bits >> 8 * sizeof(Half));
}

template <class Whole, class Half>
EMULATOR_INLINE void join(Whole& whole, Half low, Half high) {
  whole = bits_as<Whole>(bits_as<uint64_t>(low) | bits_as<uint64_t>(high) << 8 * sizeof(Half));
}

}  // namespace emulator
