// Integer helpers for host and device.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <class T>
HOST_DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HOST_DEVICE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// 0 for any count below 2^31, but the compiler cannot know that. What depends on it is therefore worked out
// where it is used, and not hoisted out of the loops into registers that would spill.
template <class T>
HOST_DEVICE constexpr T varying_zero(T count) {
  return count >> 31;
}

// Division of any n in [0, 2^31) by a number known on the host, as a multiply and a shift.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    return {value, uint32_t(ceil_div(uint64_t{1} << (31 + shift), uint64_t(value))), shift};
  }
  HOST_DEVICE constexpr int quotient(int n) const {
    return int(uint32_t(uint64_t(2u * uint32_t(n)) * multiplier >> 32) >> shift);
  }
  HOST_DEVICE constexpr int ceiling(int n) const { return quotient(n + value - 1); }
  HOST_DEVICE constexpr int remainder(int n) const { return n - quotient(n) * value; }
};

}  // namespace attngen
