// Sage's scales of one step's keys, where each 64 share one. The loading warp looks them up, and they travel
// with the stage of K. A consumer then folds them into its exponents, at no cost a score.
#pragma once

#include "attention/parts/tile.h"
#include "device/fragment.h"
#include "device/ptx/warp.cuh"

namespace attngen::prefill::hopper {

template <int kKeys>
struct alignas(kKeys / 16) BlockScales {
  static constexpr int kBlockKeys = 64, kBlocks = kKeys / kBlockKeys;
  static constexpr int kScores = kBlockKeys / 2;  // that a lane has in a block

  float of[kBlocks];

  // If not, the step is not full, a block's keys differ, or a scale is not positive and finite.
  DEVICE bool exist() const { return of[0] != 0; }

  // The whole warp calls this, and gets one answer.
  DEVICE static BlockScales find(const attention::Problem& problem, const attention::Tile& tile,
                                 attention::KeySpan span) {
    BlockScales found = {};
    if (span.end - span.first < kKeys) return found;
    constexpr int kOwnKeys = kKeys / 32, kLanes = kBlockKeys / kOwnKeys;
    float own = 1;
    bool is_good = true;
    if (const attention::TokenScales& scales = problem.k_token_scales; scales.data) {
      const int first = tile.sequence.kv_first + span.first + ptx::lane() * kOwnKeys;
      own = scales.at(tile.sequence.index, tile.kv_head, first);
      is_good = is_positive_and_finite(own);
      UNROLL
      for (int i = 1; i < kOwnKeys; ++i)
        is_good &= scales.at(tile.sequence.index, tile.kv_head, first + i) == own;
    }
    is_good &= own == __shfl_sync(ptx::kAllLanes, own, 0, kLanes);
    if (!__all_sync(ptx::kAllLanes, is_good)) own = 0;
    UNROLL
    for (int block = 0; block < kBlocks; ++block)
      found.of[block] = __shfl_sync(ptx::kAllLanes, own, block * kLanes);
    return found;
  }

  // Each row's largest scaled product, over the whole quad. Of floats, it is exact only if it is not
  // negative.
  template <class Product>
  DEVICE void find_row_max(float (&row_max)[2], const Product (&products)[kKeys / 2]) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const auto bits = [&](int slot) {
          return bit_cast<int>(products[block * kScores + fragment::element(half, slot)]);
        };
        int largest = max(bits(0), bits(1));
        UNROLL
        for (int slot = 2; slot < kScores / 2; slot += 2)
          largest = __vimax3_s32(largest, bits(slot), bits(slot + 1));
        const float scaled = float(bit_cast<Product>(largest)) * of[block];
        row_max[half] = block ? fmaxf(row_max[half], scaled) : scaled;
      }
      row_max[half] = ptx::quad_max(row_max[half]);
    }
  }
};

}  // namespace attngen::prefill::hopper
