// A block's run of scores, held in registers as their ordered bits.
#pragma once

#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/topk/ordered_bits.h"
#include "indexer/topk/problem.h"

namespace attngen::topk {

// Bit j of lane i becomes bit i of lane j.
DEVICE uint32_t transpose_bits(uint32_t bits) {
  uint32_t lower = 0x0000ffff;
  UNROLL
  for (int distance = 16; distance > 0; distance /= 2, lower ^= lower << distance) {
    const uint32_t other = __shfl_xor_sync(ptx::kAllLanes, bits, distance);
    bits = ptx::lane() & distance ? (bits & ~lower) | (other >> distance & lower)
                                  : (bits & lower) | (other << distance & ~lower);
  }
  return bits;
}

// Each warp holds kWarpScores neighbours, read a lane at a time, so rows need no alignment. Unless kStreams,
// the scores make one tile, which is read once.
template <bool kStreams>
class Tile {
 public:
  DEVICE Tile(Format format, const char* scores, int length, bool nan_is_highest)
      : format_(format), source_(scores), length_(length), nan_is_highest_(nan_is_highest) {
    if (!kStreams && warp_start(0) < length_) load(warp_start(0) + ptx::lane());
  }

  DEVICE int tiles() const { return kStreams ? (length_ - 1) / kTileScores + 1 : 1; }

  // False for a warp that has no score in that tile.
  DEVICE bool move_to(int index) {
    if (warp_start(index) >= length_) return false;
    if (kStreams) load(warp_start(index) + ptx::lane());
    return true;
  }

  // Counts scores in `bins` of 2^shift from `low` up. All others go to one further bin, which saves a branch.
  DEVICE void count(uint32_t* histogram, uint32_t bins, OrderedBits low, int shift) const {
    UNROLL
    for (const OrderedBits score : scores_) atomicAdd(histogram + lesser((score - low) >> shift, bins), 1);
  }

  // Whether the warp has a score among the `count` values from `low` up.
  DEVICE bool has_any(OrderedBits low, uint32_t count) const {
    uint32_t nearest = UINT32_MAX;
    UNROLL
    for (const OrderedBits score : scores_) nearest = lesser(nearest, score - low);
    return __any_sync(ptx::kAllLanes, nearest < count);
  }

  // Bit i tells whether the tile's score 32 * threadIdx.x + i reaches `lowest`, which is not 0.
  DEVICE uint32_t mask_from(OrderedBits lowest) const {
    uint32_t mask = 0;
    UNROLL
    for (int i = kLaneScores - 1; i >= 0; --i) {  // shifts in the carry of each comparison
      asm("{.reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0;}"
          : "+r"(mask)
          : "r"(scores_[i]), "r"(-lowest));
    }
    return transpose_bits(mask);
  }

 private:
  DEVICE static int warp_start(int tile) {
    return tile * kTileScores + ptx::uniform(threadIdx.x / kWarpLanes) * kWarpScores;
  }

  DEVICE void load(int first) {
    const int left = length_ - first;
    if (format_ == Format::fp32) {
      read(reinterpret_cast<const uint32_t*>(source_) + first, left, 0xff800000);
    } else {
      read(reinterpret_cast<const uint16_t*>(source_) + first, left,
           format_ == Format::bf16 ? 0xff80 : 0xfc00);
      if (format_ == Format::bf16) {
        widen<Dtype::bf16>();
      } else {
        widen<Dtype::fp16>();
      }
    }
    if (nan_is_highest_) {
      UNROLL
      for (uint32_t& score : scores_) score = __float_as_uint(fminf(__uint_as_float(score), INFINITY));
    }
    // NaN becomes -inf, and -0 becomes 0.
    UNROLL
    for (uint32_t& score : scores_) score = to_ordered(fmaxf(__uint_as_float(score), -INFINITY) + 0.f);
  }

  template <class Bits>
  DEVICE void read(const Bits* scores, int left, uint32_t minus_infinity) {
    UNROLL
    for (int i = 0; i < kLaneScores; ++i)
      scores_[i] = i * kWarpLanes < left ? scores[i * kWarpLanes] : minus_infinity;
  }

  template <Dtype kDtype>
  DEVICE void widen() {
    UNROLL
    for (uint32_t& bits : scores_) bits = __float_as_uint(ptx::unpack<kDtype>(bits).x);
  }

  Format format_;
  const char* source_;
  int length_;
  bool nan_is_highest_;
  OrderedBits scores_[kLaneScores];
};

}  // namespace attngen::topk
