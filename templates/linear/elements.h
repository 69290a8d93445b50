// Small tensors whose dtype is known only at run time. A null `data` is an absent argument.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace attngen::linear {

// A vector or a matrix of int32 or int64. Strides count elements.
struct Indices {
  const void* data;
  int64_t row_stride, column_stride;
  bool is_wide;

  HOST_DEVICE int64_t at(int row, int column = 0) const {
    const int64_t place = row * row_stride + column * column_stride;
    return is_wide ? static_cast<const int64_t*>(data)[place] : static_cast<const int32_t*>(data)[place];
  }
  // What does not fit an int stays out of every range.
  HOST_DEVICE int operator[](int row) const { return int(clamp<int64_t>(at(row), INT32_MIN, INT32_MAX)); }
};

enum class Real : int { fp32, bf16, fp16 };

HOST_DEVICE constexpr int bytes_of(Real real) { return real == Real::fp32 ? 4 : 2; }

// Up to four axes of floats. Strides are in bytes, and 0 along an axis that is broadcast or absent.
struct Reals {
  char* data;
  int64_t strides[4];
  Real dtype;

  HOST_DEVICE char* address(int a, int b = 0, int c = 0, int d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
};

}  // namespace attngen::linear
