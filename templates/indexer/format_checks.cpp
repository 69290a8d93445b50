#include "indexer/format_checks.h"

namespace attngen::indexer {

int check_dim(const Tensor& tensor, int64_t dim, bool is_fp8) {
  require((0 < dim && dim <= kUsualChannels && dim % kGroupChannels == 0) || (is_fp8 && dim == kWideChannels),
          tensor.name(), " must have a head size of 32, 64, 96 or 128, or in FP8 256, got ", dim);
  return int(dim);
}

RowFormat check_quantized(const Tensor& values, const Tensor& scales) {
  const bool is_fp4 = values.dtype() != ATTNGEN_FP8_E4M3;
  const int dim = check_dim(values, int64_t{values.size(-1)} * (is_fp4 ? 2 : 1), !is_fp4);
  require(scales || !is_fp4, "an FP4 ", values.name(), " needs ", scales.name(), ", got none");
  scales.require_dtype({is_fp4 ? ATTNGEN_INT32 : ATTNGEN_FP32})
      .require_shape(values.leading_shape(values.ndim() - 1), "[...], one for each row");
  return {is_fp4 ? IndexFormat::fp4 : IndexFormat::fp8, dim};
}

Rows leading_rows(const Tensor& tensor, int axes) {
  if (!tensor) return {};
  const auto stride = [&](int axis) { return axis < axes ? tensor.byte_stride(axis) : 0; };
  return {tensor.data(), stride(0), stride(1), stride(2)};
}

IndexFormat format_in(const Tensor& cache, int dim) {
  return cache.size(3) == dim / 2 + kScaleBytes ? IndexFormat::fp4 : IndexFormat::fp8;
}

Quantized check_cache(const Tensor& cache, RowFormat row) {
  const int slot_bytes = row.bytes() + kScaleBytes;
  cache.require_shape({Shape::kAny, Shape::kAny, 1, slot_bytes}, "[pages, page_size, 1, bytes of a key + 4]");
  const int page_size = cache.size(1);
  require(page_size > 0 && page_size % kPageUnit == 0, "cache must have a page size that is a multiple of ",
          kPageUnit, ", got ", page_size);
  require(cache.empty() || (cache.stride(3) == 1 && cache.stride(1) == slot_bytes),
          "cache must have contiguous pages, got strides of ", cache.stride(1), " and ", cache.stride(3),
          " within one");
  const int64_t page_stride = cache.stride(0);
  require(uintptr_t(cache.data()) % 16 == 0 && page_stride % 16 == 0,
          "cache must have pages that start at multiples of 16 bytes, got address ", cache.data<void>(),
          " and a stride of ", page_stride, kLimit);
  return {{cache.data(), page_stride, row.bytes(), 0},
          {cache.data() + int64_t{page_size} * row.bytes(), page_stride, kScaleBytes, 0}};
}

}  // namespace attngen::indexer
