// From a warpgroup's product of one step and one panel to logits. Lane t of a quad holds the panel's columns
// 32 t to 32 t + 31, for two keys.
#pragma once

#include "indexer/logits/operands.cuh"
#include "indexer/logits/output.cuh"

namespace attngen::indexer::hopper {

constexpr int kLaneColumns = kPanelColumns / 4;
using Scores = float[2 * kLaneColumns];

// This key of a step and the one 8 further are the lane's rows of the product.
DEVICE int upper_key() { return threadIdx.x % kPanelThreads / 32 * 16 + ptx::lane() / 4; }
DEVICE int own_key() { return upper_key() + ptx::lane() % 2 * 8; }  // the one that it stores

// Negates the scores of the keys whose scales are negative, since only a magnitude can follow the ReLU.
DEVICE void apply_signs(Scores& scores, float own_scale) {
  const auto sign_of_lane = [&](int lane) {
    return __shfl_sync(ptx::kAllLanes, own_scale, lane) < 0 ? -1.f : 1.f;
  };
  const float upper = sign_of_lane(ptx::lane() & ~1), lower = sign_of_lane(ptx::lane() | 1);
  UNROLL
  for (int i = 0; i < 2 * kLaneColumns; ++i) scores[i] *= i % 4 < 2 ? upper : lower;
}

// Of own_key, and of the lane's other key.
struct Sums {
  float own, other;
};

// The lane's part of the  sum over heads of  weight * ReLU(S)
DEVICE Sums sum_heads(const Scores& scores, const float (&weights)[kLaneColumns]) {
  float sums[4] = {};  // two for each key, so that no add waits for the one before
  UNROLL
  for (int i = 0; i < 2 * kLaneColumns; ++i)
    sums[i % 4] = add_head(sums[i % 4], weights[i / 4 * 2 + i % 2], scores[i]);
  const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
  return {ptx::lane() % 2 ? lower : upper, ptx::lane() % 2 ? upper : lower};
}

// logit = |key's scale| * sum. A panel has kPanelRows queries.
template <int kPanelRows, class Logit>
DEVICE void store_logits(const OutputRow& row, int key, Sums sums, float own_scale, float other_scale) {
  if constexpr (kPanelRows == 2) {  // two lanes share a query
    sums.own += __shfl_xor_sync(ptx::kAllLanes, sums.other, 1);
  } else {
    row.store<Logit>(key ^ 8, fabsf(other_scale) * sums.other);
  }
  row.store<Logit>(key, fabsf(own_scale) * sums.own);
}

}  // namespace attngen::indexer::hopper
