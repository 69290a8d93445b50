// A block's run of scores, held in registers as unsigned ranks that order as the scores do.
#pragma once

#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/topk/problem.h"

namespace attngen::topk {

// That of the most negative finite number. Below it lie NaN, -inf and the places past a row's end.
constexpr uint32_t kLowestRank = 0x00800000;

DEVICE uint32_t rank_of(float score) {
  const int bits = __float_as_int(fmaxf(score, -INFINITY) + 0.f);  // NaN becomes -inf, and -0 becomes 0
  return bits ^ (bits >> 31 | 0x80000000u);
}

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
  DEVICE Tile(Format format, const char* scores, int length)
      : format_(format), scores_(scores), length_(length) {
    if (!kStreams && warp_start(0) < length_) load(warp_start(0) + ptx::lane());
  }

  DEVICE int tiles() const { return kStreams ? (length_ - 1) / kTileScores + 1 : 1; }

  // False for a warp that has no score in that tile.
  DEVICE bool move_to(int index) {
    if (warp_start(index) >= length_) return false;
    if (kStreams) load(warp_start(index) + ptx::lane());
    return true;
  }

  // Counts ranks in `bins` of 2^shift from `low` up. All others go to one further bin, which saves a branch.
  DEVICE void count(uint32_t* histogram, uint32_t bins, uint32_t low, int shift) const {
    UNROLL
    for (const uint32_t rank : ranks_) atomicAdd(histogram + lesser((rank - low) >> shift, bins), 1);
  }

  // Whether the warp has any of `count` ranks from `low` up.
  DEVICE bool has_any(uint32_t low, uint32_t count) const {
    uint32_t nearest = UINT32_MAX;
    UNROLL
    for (const uint32_t rank : ranks_) nearest = lesser(nearest, rank - low);
    return __any_sync(ptx::kAllLanes, nearest < count);
  }

  // Bit i tells whether the tile's rank 32 * threadIdx.x + i reaches `lowest`, which is not 0.
  DEVICE uint32_t bits_from(uint32_t lowest) const {
    uint32_t bits = 0;
    UNROLL
    for (int i = kLaneScores - 1; i >= 0; --i) {  // shifts in the carry of each comparison
      asm("{.reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0;}"
          : "+r"(bits)
          : "r"(ranks_[i]), "r"(-lowest));
    }
    return transpose_bits(bits);
  }

 private:
  DEVICE static int warp_start(int tile) {
    return tile * kTileScores + ptx::uniform(threadIdx.x / kWarpLanes) * kWarpScores;
  }

  DEVICE void load(int first) {
    const int left = length_ - first;
    if (format_ == Format::fp32) {
      read(reinterpret_cast<const uint32_t*>(scores_) + first, left);
    } else {
      read(reinterpret_cast<const uint16_t*>(scores_) + first, left);
      if (format_ == Format::bf16) {
        widen<Dtype::bf16>();
      } else {
        widen<Dtype::fp16>();
      }
    }
    UNROLL
    for (uint32_t& rank : ranks_) rank = rank_of(__uint_as_float(rank));
  }

  template <class Bits>
  DEVICE void read(const Bits* scores, int left) {
    constexpr uint32_t kNan = 0xffffffff;  // in every format
    UNROLL
    for (int i = 0; i < kLaneScores; ++i) ranks_[i] = i * kWarpLanes < left ? scores[i * kWarpLanes] : kNan;
  }

  template <Dtype kDtype>
  DEVICE void widen() {
    UNROLL
    for (uint32_t& bits : ranks_) bits = __float_as_uint(ptx::unpack<kDtype>(bits).x);
  }

  Format format_;
  const char* scores_;
  int length_;
  uint32_t ranks_[kLaneScores];
};

}  // namespace attngen::topk
