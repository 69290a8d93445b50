// The largest of a lane's scores in one row. Floats of one sign are ordered as their bits are, and SM90
// compares three integers at once.
#pragma once

#include "device/fragment.h"
#include "device/ptx/warp.cuh"

namespace attngen {

template <int kSize, class OfThree>
DEVICE float choose_by_bits(const float (&scores)[kSize], int half, OfThree of_three) {
  const auto bits = [&](int slot) { return __float_as_int(scores[fragment::element(half, slot)]); };
  int chosen[] = {bits(0), bits(1)};
  UNROLL
  for (int slot = 2; slot < kSize / 2; slot += 2) {
    int& chain = chosen[slot / 2 % 2];
    chain = of_three(chain, bits(slot), bits(slot + 1));
    asm("" : "+r"(chain));  // keeps the two chains apart
  }
  return __int_as_float(of_three(chosen[0], chosen[1], chosen[1]));
}

// If no score is positive, this is just one of them.
template <int kSize>
DEVICE float largest_if_positive(const float (&scores)[kSize], int half) {
  return choose_by_bits(scores, half, [](int a, int b, int c) { return __vimax3_s32(a, b, c); });
}

template <int kSize>
DEVICE float largest_if_all_negative(const float (&scores)[kSize], int half) {
  return choose_by_bits(scores, half, [](int a, int b, int c) { return int(__vimin3_u32(a, b, c)); });
}

// For scores of any sign, in twice as many instructions.
template <int kSize>
DEVICE float largest_of_lane(const float (&scores)[kSize], int half) {
  float chains[] = {scores[fragment::element(half, 0)], scores[fragment::element(half, 1)]};
  UNROLL
  for (int slot = 2; slot < kSize / 2; ++slot)
    chains[slot % 2] = fmaxf(chains[slot % 2], scores[fragment::element(half, slot)]);
  return fmaxf(chains[0], chains[1]);
}

// Turns the quad's `largest_if_positive` into each row's maximum.
template <int kSize>
DEVICE void mend_negative_max(float (&row_max)[2], const float (&scores)[kSize]) {
  if (!__any_sync(ptx::kAllLanes, fminf(row_max[0], row_max[1]) < 0)) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    row_max[half] = fmaxf(row_max[half], ptx::quad_max(largest_if_all_negative(scores, half)));
  }
}

// Each row's maximum, over the whole quad.
template <int kSize>
DEVICE void find_row_max(float (&row_max)[2], const float (&scores)[kSize]) {
  UNROLL
  for (int half = 0; half < 2; ++half) row_max[half] = ptx::quad_max(largest_if_positive(scores, half));
  mend_negative_max(row_max, scores);
}

}  // namespace attngen
