// The checked arguments of one of the spec's own variants.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen::attention {

// Rows of ints or floats, one for each sequence. The stride counts elements, and is 0 if all share a row.
struct VariantArray {
  const void* data;
  int64_t sequence_stride;
  int length;

  // 0 outside the row, where the padding of a tile may lie.
  template <class T>
  HOST_DEVICE T at(int sequence, int index) const {
    const T* row = static_cast<const T*>(data) + sequence * sequence_stride;
    return unsigned(index) < unsigned(length) ? row[index] : T{0};
  }
};

struct VariantArguments {
  static constexpr int kMaxArrays = 6, kMaxScalars = 8;

  int number;  // on the axis `variant`; 0 is none
  union {
    int32_t integer;
    float real;
  } scalars[kMaxScalars];  // ints from the front and floats from the back
  VariantArray arrays[kMaxArrays];

  HOST_DEVICE int int_at(int index) const { return scalars[index].integer; }
  HOST_DEVICE float float_at(int index) const { return scalars[kMaxScalars - 1 - index].real; }
};

}  // namespace attngen::attention
