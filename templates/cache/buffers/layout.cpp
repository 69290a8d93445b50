#include "cache/buffers/layout.h"

#include <algorithm>

#include "host/checks/overlap.h"

namespace attngen::buffers {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40;

const char* end_of(const Array& array) {
  const char* end = array.data + array.element_bytes;
  for (int axis = 0; axis < array.shape.ndim; ++axis) end += array.strides[axis] * (array.size(axis) - 1);
  return end;
}

// Elements are aligned, so those of 16 bytes meet where their first halves do.
attngen_tensor view_of(const Array& array) {
  const int bytes = std::min(array.element_bytes, 8);
  const attngen_dtype dtype = bytes == 8   ? ATTNGEN_INT64
                              : bytes == 4 ? ATTNGEN_INT32
                              : bytes == 2 ? ATTNGEN_FP16
                                           : ATTNGEN_UINT8;
  attngen_tensor view{array.data, dtype, array.shape.ndim, {}, {}};
  for (int axis = 0; axis < view.ndim; ++axis)
    view.shape[axis] = array.size(axis), view.strides[axis] = array.strides[axis] / bytes;
  return view;
}

}  // namespace

Array::Array(const Tensor& tensor, int bytes)
    : name(tensor.name()),
      has_memory(tensor.has_memory()),
      data(tensor.data()),
      element_bytes(bytes ? bytes : tensor.element_bytes()),
      shape(tensor.shape()) {
  require(0 <= bytes && bytes <= kWindowBytes && (bytes & (bytes - 1)) == 0,
          "element_bytes must be 0, 1, 2, 4, 8 or 16, got ", bytes);
  require(bytes || unsigned(tensor.dtype()) <= ATTNGEN_FP8_E5M2, "the dtype of ", tensor.name(),
          " needs element_bytes");
  require(uintptr_t(data) % element_bytes == 0, tensor.name(), " must start at a multiple of its ",
          element_bytes, "-byte elements, got address ", tensor.data<void>());
  __int128_t count = !tensor.empty();
  for (int axis = 0; axis < shape.ndim; ++axis) {
    count *= size(axis);
    require(count < kMaxElements, tensor.name(), " must have fewer than 2^40 elements, got shape ", shape,
            kLimit);
    strides[axis] = tensor.stride(axis) * element_bytes;
  }
}

int64_t Array::elements() const {
  uint64_t count = 1;  // the other sizes of an empty array may be anything
  for (int axis = 0; axis < shape.ndim; ++axis) count *= size(axis);
  return count;
}

bool Array::is_contiguous() const {
  if (elements() == 0) return true;
  int64_t covered = element_bytes;
  for (int axis = shape.ndim - 1; axis >= 0; covered *= size(axis--))
    if (size(axis) > 1 && strides[axis] != covered) return false;
  return true;
}

bool Array::has_shape_of(const Array& other) const {
  return std::equal(shape.sizes, shape.sizes + shape.ndim, other.shape.sizes,
                    other.shape.sizes + other.shape.ndim);
}

Array Array::without_axis(int axis) const {
  Array rest = *this;
  std::copy(shape.sizes + axis + 1, shape.sizes + shape.ndim, rest.shape.sizes + axis);
  std::copy(strides + axis + 1, strides + shape.ndim, rest.strides + axis);
  --rest.shape.ndim;
  return rest;
}

Array Array::stacked(int64_t count, int64_t stride) const {
  Array stack = *this;
  std::copy_n(shape.sizes, shape.ndim, stack.shape.sizes + 1);
  std::copy_n(strides, shape.ndim, stack.strides + 1);
  stack.shape.sizes[0] = count, stack.strides[0] = stride;
  ++stack.shape.ndim;
  return stack;
}

Array Array::flattened(int64_t elements) const {
  Array flat = *this;
  flat.shape = {elements};
  flat.strides[0] = element_bytes;
  return flat;
}

void require_apart(const Array& written, const Array& other) {
  if (!written.has_memory || !other.has_memory || end_of(written) <= other.data ||
      end_of(other) <= written.data)
    return;
  const TensorReader reader = TensorReader(/*needs_memory=*/true).with_64_bit_sizes();
  const attngen_tensor first = view_of(written), second = view_of(other);
  attngen::require_apart(reader.required(written.name, first), reader.required(other.name, second));
}

Transfer Layout::transfer() const {
  Transfer transfer{};
  if (entries == 0 || target.elements() == 0) return transfer;
  transfer.target = target.data, transfer.target_stride = target_stride;
  transfer.source = source.data, transfer.source_stride = source_stride;
  transfer.run_bytes = target.element_bytes;

  int64_t runs = entries;
  uintptr_t start_bits = uintptr_t(target.data) | target_stride | kWindowBytes;
  const auto add_axis = [&](int64_t size, int64_t to, int64_t from) {
    if (size == 1) return;
    if (transfer.axis_count == 0 && to == transfer.run_bytes && from == transfer.run_bytes) {
      transfer.run_bytes *= size;
      return;
    }
    transfer.axes[transfer.axis_count++] = {WideDivisor::of(size), to, from};
    runs *= size;
    start_bits |= to;
  };
  for (int axis = target.shape.ndim - 1; axis >= 0; --axis)
    add_axis(target.size(axis), target.strides[axis], source.strides[axis]);
  add_axis(repeats, repeat_stride, 0);

  const int alignment = start_bits & -start_bits;  // of every run
  transfer.windows_per_run = WideDivisor::of(windows_of(transfer.run_bytes, kWindowBytes - alignment));
  transfer.window_count = runs * transfer.windows_per_run.value;
  return transfer;
}

}  // namespace attngen::buffers
