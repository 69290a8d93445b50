#include "host/tensor.h"

#include <algorithm>
#include <utility>

namespace attngen {
namespace {

constexpr uintptr_t kPlaceholderAddress = 256;
constexpr int64_t kMaxBytes = int64_t{1} << 40;  // the reach of a tensor map's strides
constexpr int kBlockChannels = 16;

struct DtypeFacts {
  const char* name;
  int bytes;
};

// In the order of attngen_dtype, then whatever else a caller may send.
constexpr DtypeFacts kDtypes[] = {{"absent", 1},  {"float16", 2},       {"bfloat16", 2},
                                  {"float32", 4}, {"int32", 4},         {"int64", 8},
                                  {"int8", 1},    {"float8_e4m3fn", 1}, {"float4_e2m1fn_x2 (uint8)", 1},
                                  {"uint8", 1},   {"float8_e5m2", 1},   {"another dtype", 1}};

const DtypeFacts& facts(int dtype) { return kDtypes[std::min<size_t>(dtype, std::size(kDtypes) - 1)]; }

std::string either_of(std::initializer_list<attngen_dtype> dtypes) {
  std::string text;
  for (const attngen_dtype& dtype : dtypes) {
    if (!text.empty()) text += &dtype == dtypes.end() - 1 ? " or " : ", ";
    text += dtype_name(dtype);
  }
  return text;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int axis = 0; axis < shape.ndim; ++axis) {
    if (axis) stream << ", ";
    shape.sizes[axis] == Shape::kAny ? stream << "any" : stream << shape.sizes[axis];
  }
  return stream << ']';
}

const char* dtype_name(int dtype) { return facts(dtype).name; }

Tensor TensorReader::checked(const char* name, const attngen_tensor& view) const {
  Tensor tensor(name, view);
  require(bool(tensor), name, " must have a dtype, or be all zero if it is absent");
  require(0 <= view.ndim && view.ndim <= ATTNGEN_MAX_DIMS, name, " must have at most ", ATTNGEN_MAX_DIMS,
          " axes, got ", view.ndim);
  for (int axis = 0; axis < view.ndim; ++axis) {
    const int64_t size = view.shape[axis];
    require(size >> size_bits_ == 0, name, " must have sizes from 0 to 2^", size_bits_, " - 1, got ", size,
            " on axis ", axis);
    tensor.empty_ |= size == 0;
  }
  const int bytes = tensor.element_bytes_ = facts(view.dtype).bytes;
  for (int axis = 0; axis < view.ndim; ++axis) {
    const int64_t stride = tensor.stride(axis);
    require(stride >= 0, name, " must have no negative stride, got ", stride, " on axis ", axis);
    require(stride == 0 || __int128_t(stride) * bytes * (tensor.size64(axis) - 1) < kMaxBytes, name,
            " must span less than 2^40 bytes, got a stride of ", stride, " on axis ", axis, kLimit);
  }
  const bool has_memory = view.data && !tensor.empty_;
  require(has_memory || tensor.empty_ || !needs_memory_, name, " must point to device memory, got null");
  tensor.has_memory_ = has_memory && needs_memory_;
  tensor.data_ = has_memory ? view.data : reinterpret_cast<void*>(kPlaceholderAddress);
  require((uintptr_t(tensor.data_) & (bytes - 1)) == 0, name, " must start at a multiple of its ", bytes,
          "-byte elements, got address ", view.data);
  return tensor;
}

Tensor TensorReader::required(const char* name, const attngen_tensor& view) const {
  require(view.dtype != ATTNGEN_ABSENT, name, " must be a tensor, got none");
  return checked(name, view);
}

Shape Tensor::leading_shape(int axes) const {
  Shape shape{};
  shape.ndim = axes;
  std::copy_n(view_.shape, axes, shape.sizes);
  return shape;
}

Shape Tensor::strides() const {
  Shape strides = shape();
  std::copy_n(view_.strides, ndim(), strides.sizes);
  return strides;
}

bool Tensor::has_one_element() const {
  return std::all_of(view_.shape, view_.shape + ndim(), [](int64_t size) { return size == 1; });
}

const Tensor& Tensor::require_dtype(std::initializer_list<attngen_dtype> allowed) const {
  if (*this && std::find(allowed.begin(), allowed.end(), view_.dtype) == allowed.end())
    refuse(name_, " must be ", either_of(allowed), ", got ", dtype_name(view_.dtype));
  return *this;
}

const Tensor& Tensor::require_dtype_of(const Tensor& other) const {
  if (*this && view_.dtype != other.view_.dtype)
    refuse(name_, " must be ", dtype_name(other.view_.dtype), " like ", other.name_, ", got ",
           dtype_name(view_.dtype));
  return *this;
}

const Tensor& Tensor::require_ndim(int ndim, const char* axes) const {
  if (*this && view_.ndim != ndim) refuse(name_, " must have shape ", axes, ", got ", shape());
  return *this;
}

const Tensor& Tensor::require_shape(const Shape& needed, const char* axes) const {
  const auto fits = [](int64_t needed, int64_t size) { return needed == Shape::kAny || needed == size; };
  if (*this && !std::equal(needed.sizes, needed.sizes + needed.ndim, view_.shape, view_.shape + ndim(), fits))
    refuse(name_, " must have shape ", axes, " = ", needed, ", got ", shape());
  return *this;
}

const Tensor& Tensor::require_rows(int alignment) const {
  if (!*this || empty_ || ndim() == 0) return *this;
  if (size64(-1) > 1 && stride(-1) != 1)
    refuse(name_, " must have a last stride of 1, got strides ", strides(), kLimit);
  const uintptr_t excess = uintptr_t(data_) & (alignment - 1);
  require(excess == 0, name_, " must start at a multiple of ", alignment, " bytes, got an address ", excess,
          " past one", kLimit);
  for (int axis = 0; axis < ndim() - 1; ++axis)
    if (byte_stride(axis) & (alignment - 1))
      refuse(name_, " must have strides that are multiples of ", alignment, " bytes, got strides ", strides(),
             " of ", element_bytes(), "-byte elements", kLimit);
  return *this;
}

const Tensor& Tensor::require_writable() const {
  if (!*this || empty_) return *this;
  // The usual case, in which strides fall from the first axis to the last, takes one pass.
  int axis = ndim() - 1;
  for (int64_t covered = 0; axis >= 0 && (size64(axis) == 1 || stride(axis) > covered); --axis)
    covered += stride(axis) * (size64(axis) - 1);
  if (axis < 0) return *this;
  // Each axis must step past all that the finer ones cover.
  for (axis = 0; axis < ndim(); ++axis) {
    int64_t covered = 0;
    for (int other = 0; other < ndim(); ++other)
      if (std::pair(stride(other), other) < std::pair(stride(axis), axis))
        covered += stride(other) * (size64(other) - 1);
    if (size64(axis) > 1 && stride(axis) <= covered)
      refuse(name_, " is written, so it must not overlap itself, got shape ", shape(), " with strides ",
             strides());
  }
  return *this;
}

const Tensor& Tensor::only_with(bool has, const char* needs) const {
  require(has || !*this, name_, " needs ", needs);
  return *this;
}

Rows Tensor::rows(bool ragged) const {
  if (!*this) return {};
  if (ragged) return {data(), 0, byte_stride(0), byte_stride(1)};
  return {data(), byte_stride(0), byte_stride(1), byte_stride(2)};
}

Dtype activation_dtype(const Tensor& tensor) {
  return tensor.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16}).dtype() == ATTNGEN_FP16 ? Dtype::fp16
                                                                                    : Dtype::bf16;
}

KvDtype cache_dtype(const Tensor& cache, const Tensor& activations) {
  cache.require_dtype(
      {activations.dtype(), ATTNGEN_FP8_E4M3, ATTNGEN_FP8_E5M2, ATTNGEN_INT8, ATTNGEN_FP4_E2M1_X2});
  if (cache.dtype() == ATTNGEN_FP8_E4M3 || cache.dtype() == ATTNGEN_FP8_E5M2) return KvDtype::fp8;
  if (cache.dtype() == ATTNGEN_INT8) return KvDtype::int8;
  return cache.dtype() == ATTNGEN_FP4_E2M1_X2 ? KvDtype::nvfp4 : KvDtype::same;
}

int64_t channels(const Tensor& tensor) {
  return int64_t{tensor.size(-1)} * (tensor.dtype() == ATTNGEN_FP4_E2M1_X2 ? 2 : 1);
}

void require_block_scales(const Tensor& scales, const Tensor& values) {
  if (values.dtype() != ATTNGEN_FP4_E2M1_X2) {
    if (scales) refuse(scales.name(), " needs an FP4 ", values.name(), ", got ", dtype_name(values.dtype()));
    return;
  }
  require(bool(scales), "an FP4 ", values.name(), " needs ", scales.name(), ", got none");
  const Shape shape = values.leading_shape(values.ndim() - 1).with({channels(values) / kBlockChannels});
  scales.require_dtype({ATTNGEN_FP8_E4M3}).require_shape(shape, "[..., heads, dim / 16]").require_rows(2);
}

}  // namespace attngen
