// The factors that normalise a band's queries and keys. The tiles keep their values, so no norm is rounded.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

template <class Config>
DEVICE bool levels_keys(const Problem& problem) {
  return Config::kSubtracts && Config::kDtype == Dtype::fp16 && problem.normalises;
}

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

// Of a band's 16 x 16 block, the diagonal elements of the lane's two rows. One lane of a quad has them.
DEVICE bool has_diagonal(Seat seat) { return seat.lane() % 4 == seat.lane() / 8; }
DEVICE float2 diagonal_of(Seat seat, const Block& block) {
  return seat.lane() / 4 % 2 ? float2{block[1], block[7]} : float2{block[0], block[6]};
}

// The sums of squares of the lane's two rows, from the diagonal of X Xᵀ.
template <class Config>
DEVICE float2 sums_of_squares(const Stage<Config>& stage, int tile) {
  const uint32_t start = warp::Operand<Panel>{stage.address(tile), stage.band() * kBandRows}.down_first();
  Block block = {};
  UNROLL
  for (int chunk = 0; chunk < kPanelChannels / kChunkChannels; chunk += 2) {
    uint32_t x[4];
    ptx::load_matrices(x, Panel::advance(start, 0, chunk));
    ptx::mma<Config::kDtype>(block, x, x[0], x[2]);
    ptx::mma<Config::kDtype>(block + 4, x, x[1], x[3]);
  }
  return diagonal_of(stage, block);
}

template <class Config>
DEVICE void note_key_norms(const Stage<Config>& stage, float2 sums) {
  if (!has_diagonal(stage)) return;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float& of_key = stage.factors.of_key[stage.row(half)];
    const float level = Config::kDtype == Dtype::fp16 ? of_key : 1;
    of_key = rsqrtf((half ? sums.y : sums.x) + kNormEpsilon * (level * level));
  }
}

template <class Config>
DEVICE void note_query_norms(const Stage<Config>& stage, float2 sums, float scale) {
  if (!has_diagonal(stage)) return;
  UNROLL
  for (int half = 0; half < 2; ++half)
    stage.factors.of_query[stage.row(half)] = scale * rsqrtf((half ? sums.y : sums.x) + kNormEpsilon);
}

}  // namespace attngen::linear::chunks
