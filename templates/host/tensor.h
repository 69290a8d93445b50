// Checks on the tensors that come through the C interface. They build no string unless they fail.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>

#include "attngen/core.h"
#include "device/options.h"
#include "device/views.h"
#include "host/error.h"

namespace attngen {

struct Shape {
  static constexpr int64_t kAny = -1;  // in a required shape: any size

  int ndim = 0;
  int64_t sizes[ATTNGEN_MAX_DIMS] = {};

  Shape(std::initializer_list<int64_t> list) {
    for (const int64_t size : list) sizes[ndim++] = size;
  }
  Shape with(std::initializer_list<int64_t> more) const {
    Shape longer = *this;
    for (const int64_t size : more) longer.sizes[longer.ndim++] = size;
    return longer;
  }
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

const char* dtype_name(int dtype);

// One argument, false if absent. Its sizes fit an int and its strides are not negative.
// Negative axes count from the end. Checks of an absent tensor pass, and its views are null.
class Tensor {
 public:
  explicit operator bool() const { return view_.dtype != ATTNGEN_ABSENT; }
  const char* name() const { return name_; }
  attngen_dtype dtype() const { return attngen_dtype(view_.dtype); }
  int ndim() const { return view_.ndim; }
  int size(int axis) const { return int(view_.shape[index(axis)]); }
  int64_t size64(int axis) const { return view_.shape[index(axis)]; }
  Shape shape() const { return leading_shape(ndim()); }
  Shape leading_shape(int axes) const;
  bool empty() const { return empty_; }
  bool has_memory() const { return has_memory_; }  // never in a plan
  bool has_one_element() const;
  int element_bytes() const { return element_bytes_; }

  // In elements. 0 where no step is ever taken: along an axis of size 1, and in an empty tensor.
  int64_t stride(int axis) const { return empty_ || size64(axis) == 1 ? 0 : view_.strides[index(axis)]; }
  int64_t byte_stride(int axis) const { return stride(axis) * element_bytes(); }

  // Null exactly if absent: a tensor without memory gets an aligned placeholder.
  template <class T = char>
  T* data() const {
    return static_cast<T*>(data_);
  }

  // `axes` says what the sizes mean, as in "[batch, heads]".
  const Tensor& require_dtype(std::initializer_list<attngen_dtype> allowed) const;
  const Tensor& require_dtype_of(const Tensor& other) const;
  const Tensor& require_ndim(int ndim, const char* axes) const;
  const Tensor& require_shape(const Shape& shape, const char* axes) const;
  // The last stride is 1; the address and the other strides are multiples of `alignment` bytes.
  const Tensor& require_rows(int alignment = 16) const;
  // No two elements share an address.
  const Tensor& require_writable() const;
  // Refuses this argument unless the call has what it `needs`, as in "a page table".
  const Tensor& only_with(bool has, const char* needs) const;

  // The first axes as [outer, token, head], or as [token, head] if ragged.
  Rows rows(bool ragged = false) const;

  // Of one float32, [heads] or [batch, heads].
  PerHead by_head() const { return {data<float>(), ndim() == 2 ? stride(0) : 0, ndim() ? stride(-1) : 0}; }
  IndexTable table() const { return *this ? IndexTable{data<int32_t>(), stride(0)} : IndexTable{}; }

 private:
  friend class TensorReader;
  Tensor(const char* name, const attngen_tensor& view) : name_(name), view_(view) {}
  int index(int axis) const { return axis < 0 ? axis + ndim() : axis; }
  Shape strides() const;

  const char* name_;
  const attngen_tensor& view_;
  void* data_ = nullptr;
  int element_bytes_ = 1;
  bool empty_ = false, has_memory_ = false;
};

// Makes Tensors of a call's views. A plan reads no memory, so there it accepts views without any.
class TensorReader {
 public:
  explicit TensorReader(bool needs_memory) : needs_memory_(needs_memory) {}
  // Most arguments of most calls are absent, so that case is inline.
  Tensor optional(const char* name, const attngen_tensor& view) const {
    return view.dtype || view.data || view.ndim ? checked(name, view) : Tensor(name, view);
  }
  Tensor required(const char* name, const attngen_tensor& view) const;
  // Also accepts sizes that do not fit an int, which only `size64` and `shape` then give.
  TensorReader with_64_bit_sizes() const {
    TensorReader reader = *this;
    reader.size_bits_ = 63;
    return reader;
  }

 private:
  Tensor checked(const char* name, const attngen_tensor& view) const;

  bool needs_memory_;
  int size_bits_ = 31;
};

// Refuses all but fp16 and bf16.
Dtype activation_dtype(const Tensor& tensor);

// Refuses all but the dtype of `activations`, either FP8, INT8 and FP4.
KvDtype cache_dtype(const Tensor& cache, const Tensor& activations);

// The size of the last axis, in which an FP4 element counts twice.
int64_t channels(const Tensor& tensor);

// Checks the FP8 scales, one for each 16 channels, that come with FP4 `values` and with no others.
void require_block_scales(const Tensor& scales, const Tensor& values);

}  // namespace attngen
