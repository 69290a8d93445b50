// Checked tensors as kernels address them. A null `data` is an absent argument.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen {

// Rows of channels, indexed by (batch or page, token, head). Strides are in bytes; ragged tensors have
// an outer stride of 0.
struct Rows {
  char* data;
  int64_t outer_stride, token_stride, head_stride;

  HOST_DEVICE char* at(int outer, int token, int head) const {
    return data + outer * outer_stride + token * token_stride + head * head_stride;
  }
};

// A float for each sequence and head. Strides count elements, and are 0 along an axis that is broadcast.
struct PerHead {
  const float* data;
  int64_t sequence_stride, head_stride;

  HOST_DEVICE float at(int sequence, int head) const {
    return data[sequence * sequence_stride + head * head_stride];
  }
  HOST_DEVICE float at_or(int sequence, int head, float absent) const {
    return data ? at(sequence, head) : absent;
  }
};

// A matrix for each sequence and head, with contiguous rows. Strides are in bytes, and 0 where it is
// broadcast.
struct Matrices {
  const char* data;
  int64_t sequence_stride, head_stride, row_stride;
  int rows, columns;  // rows: INT_MAX if broadcast

  HOST_DEVICE int64_t offset(int sequence, int head, int index) const {
    return sequence * sequence_stride + head * head_stride + index * row_stride;
  }
  // Null past the last row.
  template <class T>
  HOST_DEVICE const T* row(int sequence, int head, int index) const {
    return index < rows ? reinterpret_cast<const T*>(data + offset(sequence, head, index)) : nullptr;
  }
};

// A matrix of indices with contiguous rows. The stride counts elements.
struct IndexTable {
  const int32_t* data;
  int64_t row_stride;

  HOST_DEVICE int at(int row, int column) const { return data[row * row_stride + column]; }
};

}  // namespace attngen
