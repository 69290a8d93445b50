#pragma once

#include "device/options.h"
#include "toy/factor.h"

namespace attngen {

struct Params {
  volatile float* data;
  bool negate;
};

// Holds kWidth values at once, so a wide one spills.
template <int kWidth, Option kNegate>
DEVICE void run(Params params) {
  __shared__ volatile float factors[32];
  factors[threadIdx.x % 32] = enabled(kNegate, params.negate) ? -kFactor : kFactor;
  float values[kWidth];
  UNROLL
  for (int i = 0; i < kWidth; ++i) values[i] = params.data[i];
  UNROLL
  for (int i = 0; i < kWidth; ++i) params.data[i] = values[kWidth - 1 - i] * factors[i % 32];
}

}  // namespace attngen
