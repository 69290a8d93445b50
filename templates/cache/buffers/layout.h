// Turns the shapes and strides of a copy into the runs of bytes that a kernel walks.
#pragma once

#include "cache/buffers/problem.h"
#include "host/tensor.h"

namespace attngen::buffers {

// Where the elements of a tensor lie, whatever its dtype.
struct Array {
  const char* name;
  bool has_memory;
  char* data;
  int element_bytes;
  Shape shape;
  int64_t strides[ATTNGEN_MAX_DIMS] = {};  // in bytes

  // An `element_bytes` of 0 means that of the dtype.
  Array(const Tensor& tensor, int element_bytes);

  int64_t size(int axis) const { return shape.sizes[axis]; }
  int64_t elements() const;
  bool is_contiguous() const;
  bool has_shape_of(const Array& other) const;

  Array entry() const { return without_axis(0); }
  Array without_axis(int axis) const;
  Array stacked(int64_t count, int64_t stride) const;  // with a new first axis
  Array flattened(int64_t elements) const;             // the first so many, of a contiguous array
};

// As for tensors, whose dtype may not tell the size of their elements here.
void require_apart(const Array& written, const Array& other);

// `entries` copies between arrays of one shape. Each is made `repeats` times, to targets `repeat_stride`
// apart.
struct Layout {
  Array target, source;
  int64_t entries, target_stride, source_stride;
  int64_t repeats = 1, repeat_stride = 0;

  Transfer transfer() const;
};

}  // namespace attngen::buffers
