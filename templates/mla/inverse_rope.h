// DeepSeek-V4's values are its keys, so their last channels are rotated too. The output's are turned back
// from the query's position, in neighbouring pairs:   x' = x cos + y sin,   y' = y cos - x sin
#pragma once

#include "device/views.h"

namespace attngen::mla {

struct Angle {
  float cos, sin;

  HOST_DEVICE void undo(float& x, float& y) const {
    const float first = x * cos + y * sin;
    y = y * cos - x * sin;
    x = first;
  }
};

struct InverseRope {
  static constexpr int kMostFrequencies = 32;

  Rows cos, sin;  // float32, by position and frequency
  int length, frequencies;
  Rows positions;  // by a query's outer index and token
  bool has_wide_positions;

  HOST_DEVICE int64_t position_of(int outer, int token) const {
    const char* position = positions.at(outer, token, 0);
    return has_wide_positions ? *reinterpret_cast<const int64_t*>(position)
                              : *reinterpret_cast<const int32_t*>(position);
  }
  HOST_DEVICE bool has(int64_t position) const { return uint64_t(position) < uint64_t(length); }

  // Of one of the output's last kMostFrequencies pairs. A query without keys may have any position.
  HOST_DEVICE Angle angle(int64_t position, int pair) const {
    const int frequency = pair - (kMostFrequencies - frequencies);
    if (frequency < 0 || !has(position)) return {1, 0};
    return {*reinterpret_cast<const float*>(cos.at(int(position), frequency, 0)),
            *reinterpret_cast<const float*>(sin.at(int(position), frequency, 0))};
  }
};

}  // namespace attngen::mla
