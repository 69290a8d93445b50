// Sums several values over a warp's lanes at once. Each exchange halves the values that a lane still has.
#pragma once

#include "device/chunk.h"
#include "device/ptx/warp.cuh"

namespace attngen::linear {

// Lane l gets the sum of `values[l / kSpacing]` over the lanes that lie a multiple of kSpacing from it.
template <int kCount>
DEVICE float scattered_sum(float (&values)[kCount]) {
  constexpr int kSpacing = kWarpLanes / kCount;
  UNROLL
  for (int kept = kCount / 2; kept; kept /= 2) {
    const bool keeps_upper = ptx::lane() & kSpacing * kept;
    UNROLL
    for (int i = 0; i < kept; ++i) {
      const float received =
          __shfl_xor_sync(ptx::kAllLanes, keeps_upper ? values[i] : values[i + kept], kSpacing * kept);
      values[i] = (keeps_upper ? values[i + kept] : values[i]) + received;
    }
  }
  return values[0];
}

template <int kLanes = kWarpLanes>
DEVICE float sum_of_lanes(float value) {
  return ptx::reduce_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

}  // namespace attngen::linear
