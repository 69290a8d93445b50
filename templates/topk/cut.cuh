// Finds the k-th highest rank of a row by radix selection, in at most three passes whatever the scores are.
#pragma once

#include "topk/team.cuh"
#include "topk/tile.cuh"

namespace attngen::topk {

constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kPasses = 3;
static_assert(kBins == 4 * kThreads);

// Ranks from `sure` up are chosen, and so are the first `ties` of those from `low` up to there.
struct Cut {
  uint32_t low, sure, ties;

  DEVICE static Cut from(uint32_t low) { return {low, low, 0}; }
};

class CutFinder {
 public:
  // A barrier must follow.
  DEVICE void clear() {
    UNROLL
    for (auto& histogram : histograms_) histogram[threadIdx.x] = {};
  }

  // The row has more than k places.
  DEVICE Cut find(Tile& tile, Team team, Format format, uint32_t k) {
    const int passes = format == Format::fp32 ? kPasses : kPasses - 1;  // 16-bit scores end within two digits
    uint32_t low = 0, wanted = k;
    int shift = 32;
    NO_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int digit_bits = lesser(shift, kDigitBits);
      const uint32_t bins = 1 << digit_bits;
      shift -= digit_bits;
      NO_UNROLL
      for (int i = 0; i < tile.tiles(); ++i) {
        // Back and forth, as the last tile of a pass is still in registers.
        if (!tile.move_to(pass % 2 ? tile.tiles() - 1 - i : i)) continue;
        tile.count(reinterpret_cast<uint32_t*>(histograms_[pass]), bins, low, shift);
      }
      team.sync();
      const Bin bin = bin_holding(wanted, histograms_[pass], bins, team);
      low += bin.index << shift;
      wanted -= bin.above;
      if (low < kLowestRank) return Cut::from(kLowestRank);
      if (bin.count == wanted) return Cut::from(low);
    }
    return {low, low + (1u << shift), wanted};
  }

 private:
  struct Bin {
    uint32_t index, count, above;
  };

  // The bin of the n-th highest rank, counting from 1.
  DEVICE Bin bin_holding(uint32_t n, const uint4* histogram, uint32_t bins, Team team) {
    const uint32_t group = kThreads - 1 - threadIdx.x;
    uint32_t counts[4] = {};
    for (int member = 0; 4 * group < bins && member < team.blocks; ++member) {
      const uint4 part = team.read(histogram[group], member);
      counts[0] += part.x, counts[1] += part.y, counts[2] += part.z, counts[3] += part.w;
    }
    uint32_t above = block_sums(counts[0] + counts[1] + counts[2] + counts[3], warp_sums_).before;
    UNROLL
    for (int i = 3; i >= 0; --i) {
      if (above < n && n <= above + counts[i]) found_ = {4 * group + i, counts[i], above};
      above += counts[i];
    }
    __syncthreads();
    return found_;
  }

  uint4 histograms_[kPasses][kBins / 4 + 1];  // one a pass, as other blocks may still be reading the last
  uint32_t warp_sums_[kWarps];
  Bin found_;
};

}  // namespace attngen::topk
