#include "mla/cache/v4_rows.h"

#include "host/tensor.h"

namespace attngen::mla {

V4Rows V4Rows::of(const Tensor& cache, ScalesAfter after) {
  const int bytes = cache.size(-1);
  require(bytes == 584 || bytes == 528 || bytes == 288, cache.name(),
          " packs 512 channels, so it must have a last axis of 584, 528 or 288, got ", bytes);
  const V4Format format = bytes == 584 ? V4Format::mixed : bytes == 528 ? V4Format::fp8 : V4Format::fp4;
  const int scale_bytes = kChannels / group_channels(format), value_bytes = bytes - scale_bytes;
  if (format == V4Format::mixed) {
    require(!after.row, cache.name(), " has rows of 584 bytes, whose scales are after the page");
  } else {
    require(after.row || after.page, cache.name(), " has rows of ", bytes,
            " bytes, which come in two layouts: scales_after must say \"row\" or \"page\"");
  }
  if (after.row) {
    const Rows values = cache.require_rows(16).rows();
    return {values, {values.data + value_bytes, values.outer_stride, values.token_stride, 0}, format};
  }

  require(cache.ndim() == 4, cache.name(), " has scales after each page, so it must have an axis of pages");
  const int64_t size = cache.size(1), page_stride = cache.stride(0);
  require(cache.empty() || (cache.stride(3) == 1 && (size == 1 || cache.stride(1) == bytes)), cache.name(),
          " has scales after each page, so its pages must be contiguous");
  require(cache.empty() || (uintptr_t(cache.data()) % 16 == 0 && page_stride % 16 == 0), cache.name(),
          " must have pages that start at multiples of 16 bytes, got address ", cache.data<void>(),
          " and a stride of ", page_stride, kLimit);
  return {{cache.data(), page_stride, value_bytes, 0},
          {cache.data() + size * value_bytes, page_stride, scale_bytes, 0},
          format};
}

void refuse_layout(ScalesAfter after) {
  require(!after.row && !after.page, "scales_after needs a packed cache of 512 channels");
}

}  // namespace attngen::mla
