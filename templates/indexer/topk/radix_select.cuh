// Finds the k-th highest score of a row by radix selection, in at most three passes whatever the scores are.
#pragma once

#include "indexer/topk/team.cuh"
#include "indexer/topk/tile.cuh"

namespace attngen::topk {

constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kPasses = 3;
constexpr int kGroups = kBins / 4;  // of four bins
static_assert(kGroups == kWarpLanes * kWarpLanes);

// Scores from `above` up are chosen, and so are the first `ties` of those from `low` up to there.
struct Threshold {
  OrderedBits low, above;
  uint32_t ties;

  DEVICE static Threshold from(OrderedBits low) { return {low, low, 0}; }
};

class RadixSelect {
 public:
  // A barrier must follow.
  DEVICE void clear() {
    NO_UNROLL
    for (int group = threadIdx.x; group < kGroups; group += blockDim.x) {
      UNROLL
      for (auto& histogram : histograms_) histogram.groups[group] = {};
    }
  }

  // The row has more than k places.
  template <bool kStreams>
  DEVICE Threshold find(Tile<kStreams>& tile, Team team, Format format, uint32_t k) {
    const int passes = format == Format::fp32 ? kPasses : kPasses - 1;  // 16-bit scores end within two digits
    OrderedBits low = 0;                                                // the digits found so far
    uint32_t wanted = k;                                                // of the scores that start with them
    int shift = 32;
    NO_UNROLL
    for (int pass = 0; pass < passes; ++pass) {
      const int digit_bits = lesser(shift, kDigitBits);
      const uint32_t bins = 1 << digit_bits;
      shift -= digit_bits;
      // histogram[d] = the number of scores that start with `low`, and have d as their next digit
      NO_UNROLL
      for (int i = 0; i < tile.tiles(); ++i) {
        // Back and forth, as the last tiles of a pass are still in L2.
        if (!tile.move_to(pass % 2 ? tile.tiles() - 1 - i : i)) continue;
        // So few scores are left by the last pass that most warps can skip it.
        if (pass == kPasses - 1 && !tile.has_any(low, bins)) continue;
        tile.count(&histograms_[pass].groups[0].x, bins, low, shift);
      }
      // digit = the greatest d with  sum histogram[d...] >= wanted
      const Bin bin = bin_holding(wanted, histograms_[pass], bins, team);
      low += bin.index << shift;
      wanted -= bin.above;
      if (low < kLowestFiniteBits)
        return Threshold::from(kLowestFiniteBits);  // NaN and -inf are never chosen
      if (bin.count == wanted) return Threshold::from(low);
    }
    return {low, low + (1u << shift), wanted};
  }

 private:
  struct Histogram {
    uint4 groups[kGroups + 1];      // the last is for scores out of range
    uint32_t run_sums[kWarpLanes];  // of 32 groups each
  };

  struct Bin {
    uint32_t index, count, above;
  };

  // The bin of the n-th highest score, counting from 1. It is found in two steps, by way of the runs' sums,
  // so that few counts cross between blocks.
  DEVICE Bin bin_holding(uint32_t n, Histogram& histogram, uint32_t bins, Team team) {
    __syncthreads();
    NO_UNROLL
    for (int group = threadIdx.x; group < kGroups; group += blockDim.x) {
      const uint32_t sum =
          __reduce_add_sync(ptx::kAllLanes, 4 * group < bins ? sum_of(histogram.groups[group]) : 0);
      if (ptx::lane() == 0) histogram.run_sums[group / kWarpLanes] = sum;
    }
    team.sync();
    if (ptx::uniform(threadIdx.x / kWarpLanes) == 0) search(n, histogram, team);
    __syncthreads();
    return found_;
  }

  DEVICE void search(uint32_t n, const Histogram& histogram, Team team) {
    const int place = kWarpLanes - 1 - ptx::lane();  // from the top down
    const uint32_t coarse = team.sum(histogram.run_sums[place]), through = ptx::inclusive_sum(coarse);
    const int lane = __ffs(__ballot_sync(ptx::kAllLanes, through >= n)) - 1;

    const uint32_t group = ptx::broadcast(place, lane) * kWarpLanes + place;
    const uint4 fine = team.sum(histogram.groups[group]);
    const uint32_t counts[] = {fine.x, fine.y, fine.z, fine.w};
    uint32_t above = ptx::broadcast(through - coarse, lane) + ptx::inclusive_sum(sum_of(fine)) - sum_of(fine);
    UNROLL
    for (int i = 3; i >= 0; --i) {
      if (above < n && n <= above + counts[i]) found_ = {4 * group + i, counts[i], above};
      above += counts[i];
    }
  }

  DEVICE static uint32_t sum_of(uint4 group) { return group.x + group.y + group.z + group.w; }

  Histogram histograms_[kPasses];  // one a pass, as other blocks may still be reading the last
  Bin found_;
};

}  // namespace attngen::topk
