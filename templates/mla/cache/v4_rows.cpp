#include "mla/cache/v4_rows.h"

#include "host/tensor.h"

namespace attngen::mla {

V4Rows V4Rows::of(const Tensor& cache) {
  require(cache.ndim() == 4, cache.name(), " has rows of 584 bytes, so it must have an axis of pages");
  const int64_t size = cache.size(1), page_stride = cache.stride(0);
  require(cache.empty() || (cache.stride(3) == 1 && (size == 1 || cache.stride(1) == kBytes)), cache.name(),
          " has rows of 584 bytes, so its pages must be contiguous");
  require(cache.empty() || (uintptr_t(cache.data()) % 16 == 0 && page_stride % 16 == 0), cache.name(),
          " must have pages that start at multiples of 16 bytes, got address ", cache.data<void>(),
          " and a stride of ", page_stride, kLimit);
  return {{cache.data(), page_stride, kValueBytes, 0},
          {cache.data() + size * kValueBytes, page_stride, kExponentBytes, 0}};
}

}  // namespace attngen::mla
