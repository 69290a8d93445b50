// The factors that normalise a band's queries and keys. The tiles keep their values, so no norm is rounded.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

// fp16 lacks the range for u / |k|, so each key is first brought near 1, by a power of two that `of_key`
// gets.
template <class Config>
DEVICE void level_keys(const Stage<Config>& stage) {
  constexpr int kChunks = Config::kKeyDim / kChunkChannels / 2;  // of each of a row's two lanes
  constexpr uint32_t kExponent = 0x7c00, kUnit = 0x0400, kOne = 0x3c00;
  const int row = stage.band() * kBandRows + stage.lane() % kBandRows,
            first = stage.lane() / kBandRows * kChunks;
  uint32_t largest = kUnit;
  NO_UNROLL
  for (int i = first; i < first + kChunks; ++i) {
    const Chunk chunk = stage.at(stage.kK, row, i);
    UNROLL
    for (const uint32_t pair : chunk.words)
      largest = greater(largest, greater(pair & kExponent, pair >> 16 & kExponent));
  }
  largest = greater(largest, __shfl_xor_sync(ptx::kAllLanes, largest, kBandRows));
  const uint32_t factors = (2 * kOne - lesser(largest, 2 * kOne - kUnit)) * 0x10001;
  NO_UNROLL
  for (int i = first; i < first + kChunks; ++i) {
    Chunk chunk = stage.at(stage.kK, row, i);
    UNROLL
    for (uint32_t& pair : chunk.words) pair = ptx::multiply_pairs<Dtype::fp16>(pair, factors);
    stage.at(stage.kK, row, i) = chunk;
  }
  if (first == 0) stage.factors.of_key[row] = ptx::unpack<Dtype::fp16>(factors).x;
  __syncwarp();
}

// The sums of squares of the lane's two rows, from the diagonal of X Xᵀ. One lane of a quad has them.
template <class Config>
DEVICE float2 sums_of_squares(const Stage<Config>& stage, int tile) {
  const uint32_t start = warp::Operand<Panel>{stage.address(tile), stage.band() * kBandRows}.down_first();
  float upper[4] = {}, lower[4] = {};
  UNROLL
  for (int chunk = 0; chunk < kPanelChannels / kChunkChannels; chunk += 2) {
    uint32_t x[4];
    ptx::load_matrices(x, Panel::advance(start, 0, chunk));
    ptx::mma<Config::kDtype>(upper, x, x[0], x[2]);
    ptx::mma<Config::kDtype>(lower, x, x[1], x[3]);
  }
  return stage.lane() / 4 % 2 ? float2{upper[1], lower[3]} : float2{upper[0], lower[2]};
}

template <class Config>
DEVICE void find_norms(const Problem& problem, const Stage<Config>& stage) {
  constexpr bool kLevels = Config::kDtype == Dtype::fp16;
  float2 q{}, k{};
  if (problem.normalises) {
    if constexpr (kLevels) level_keys(stage);
    q = sums_of_squares(stage, stage.kQ);
    k = sums_of_squares(stage, stage.kK);
  }
  if (stage.lane() % 4 != stage.lane() / 8) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float &of_query = stage.factors.of_query[stage.row(half)],
          &of_key = stage.factors.of_key[stage.row(half)];
    if (problem.normalises) {
      of_query = problem.scale * rsqrtf((half ? q.y : q.x) + kNormEpsilon);
      of_key = rsqrtf((half ? k.y : k.x) + kNormEpsilon * (kLevels ? of_key * of_key : 1));
    } else {
      of_query = problem.scale, of_key = 1;
    }
  }
}

}  // namespace attngen::linear::chunks
