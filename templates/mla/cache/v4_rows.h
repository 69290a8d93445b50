// The packed caches of DeepSeek-V4 and V4.1, whose rows have 512 channels. An exponent byte e stands for a
// scale of 2^(e - 127).
//   format   values                  scales
//   mixed    448 e4m3 and 64 bf16    an exponent for each 64 e4m3, and a pad
//   fp8      512 e4m3                an exponent for each 32
//   fp4      512 e2m1                an e4m3 for each 16
// The scales follow each row, or all the rows of a page. In `mixed` it is always the page.
#pragma once

#include "device/views.h"

namespace attngen {
class Tensor;
}

namespace attngen::mla {

enum class V4Format { mixed, fp8, fp4 };

// The caller's word, since both layouts have the same size.
struct ScalesAfter {
  bool row, page;
};

struct V4Rows {
  static constexpr int kChannels = 512, kMixedFp8Channels = 448;

  Rows values, scales;  // by page and offset
  V4Format format;

  HOST_DEVICE static constexpr int group_channels(V4Format format) {
    return format == V4Format::mixed ? 64 : format == V4Format::fp8 ? 32 : 16;
  }

  static V4Rows of(const Tensor& cache, ScalesAfter after);
};

// For any other cache.
void refuse_layout(ScalesAfter after);

}  // namespace attngen::mla
