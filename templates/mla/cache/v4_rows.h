// DeepSeek-V4's packed cache. A page holds all its rows' values, and then all their exponents. The values are
// FP8 but for the last 64 channels, which are bf16. Each 64 FP8 channels have a scale of 2^(exponent - 127).
#pragma once

#include "device/views.h"

namespace attngen {
class Tensor;
}

namespace attngen::mla {

struct V4Rows {
  static constexpr int kChannels = 512, kFp8Channels = 448, kGroupChannels = 64;
  static constexpr int kValueBytes = kFp8Channels + 2 * (kChannels - kFp8Channels), kExponentBytes = 8;
  static constexpr int kBytes = kValueBytes + kExponentBytes;

  Rows values, exponents;  // by page and offset

  static V4Rows of(const Tensor& cache);
};

}  // namespace attngen::mla
