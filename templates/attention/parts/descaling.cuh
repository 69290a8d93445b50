// The scales of 8-bit queries and keys that differ within a tile: by query head, and by block of tokens.
#pragma once

#include "attention/parts/band.cuh"

namespace attngen::attention {

template <class Config, int kKeys>
DEVICE float query_scale(const Band<Config, kKeys>& band, int half) {
  const Problem& problem = band.problem;
  const Sequence& sequence = band.tile.sequence;
  const Query query = band.query(half);
  float scale = problem.q_scale.at_or(sequence.index, problem.heads_per_q_scale.quotient(query.head), 1.f);
  if (Config::kSage != Option::off && problem.q_token_scales.data && query.token >= 0)
    scale *= problem.q_token_scales.at(sequence.index, query.head, sequence.q_first + query.token);
  return scale;
}

// The scales of one step's keys, spread over the lanes of a warp.
template <class Config, int kKeys>
class KeyScales {
 public:
  DEVICE static bool exist(const Problem& problem) {
    return Config::kSage != Option::off && problem.k_token_scales.data;
  }

  DEVICE void load(const Problem& problem, const Tile& tile, KeySpan span) {
    by_32_ = (problem.k_token_scales.block.value | (tile.sequence.kv_first + span.first)) % 32 == 0;
    UNROLL
    for (float& scale : scales_) scale = 0;
    if (span.first >= span.end) return;
    UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int key = lesser(span.first + 32 * i + (by_32_ ? 0 : ptx::lane()), span.end - 1);
      scales_[i] = problem.k_token_scales.at(tile.sequence.index, tile.kv_head, tile.sequence.kv_first + key);
    }
  }

  // Takes those of equal blocks of keys, which every lane knows.
  template <int kBlocks>
  DEVICE void hold(const float (&of_blocks)[kBlocks]) {
    by_32_ = true;
    UNROLL
    for (int i = 0; i < kEach; ++i) scales_[i] = of_blocks[i * kBlocks / kEach];
  }

  template <int kBlocks>
  DEVICE void give(float (&of_blocks)[kBlocks]) const {
    UNROLL
    for (int block = 0; block < kBlocks; ++block) of_blocks[block] = scales_[block * kEach / kBlocks];
  }

  DEVICE void apply(float (&scores)[kKeys / 2]) const {
    if (by_32_ || are_alike_by_32()) {
      UNROLL
      for (int i = 0; i < kKeys / 2; ++i) scores[i] *= scales_[i / 16];
      return;
    }
    UNROLL
    for (int slot = 0; slot < kKeys / 4; ++slot) {
      const float scale =
          __shfl_sync(ptx::kAllLanes, scales_[slot / 8], fragment::column(ptx::lane(), slot % 8));
      UNROLL
      for (int half = 0; half < 2; ++half) scores[fragment::element(half, slot)] *= scale;
    }
  }

 private:
  // As are the scales for single tokens that ragged requests get, so that no two requests share one.
  DEVICE bool are_alike_by_32() const {
    bool are_alike = true;
    UNROLL
    for (const float scale : scales_) are_alike &= scale == __shfl_sync(ptx::kAllLanes, scale, 0);
    return __all_sync(ptx::kAllLanes, are_alike);
  }

  static constexpr int kEach = ceil_div(kKeys, 32);

  float scales_[kEach];
  bool by_32_;  // each 32 keys share a scale, which every lane then holds
};

}  // namespace attngen::attention
