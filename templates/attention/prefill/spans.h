// Tensor cores cut a sum off where they should round it. Over a million keys, that loses more than fp16's own
// rounding. So an fp16 kernel sums long keys a span at a time, and carries the sums over in the workspace.
#pragma once

#include "device/options.h"

namespace attngen::prefill {

constexpr int kSpanSteps = 512;

// For 16 rows: each lane's share of the output, its two sums and its two maxima.
HOST_DEVICE constexpr int carried_floats(int channels) { return 32 * (channels / 2 + 4); }

#ifdef __CUDACC__
template <class Config>
constexpr bool kCarriesSums = Config::kDtype == Dtype::fp16 && !Config::kIs8Bit;

// `next` is -1 after the last step.
template <class Config>
DEVICE bool ends_span(int step, int next) {
  return kCarriesSums<Config> && (step ^ next) & -kSpanSteps;
}

// The place in `carried` of a thread, counted among those that hold rows.
template <class Config>
DEVICE float* carried_place(float* carried, uint32_t thread, int warp_rows) {
  const uint32_t first_row = blockIdx.x * Config::kRows + thread / 32 * warp_rows;
  return carried + first_row / 16 * carried_floats(Config::kDimV) + thread % 32;
}
#endif

}  // namespace attngen::prefill
