// A decode block's shared memory.
#pragma once

#include "attention/decode/segment_queue.cuh"
#include "attention/decode/step_rows.cuh"

namespace attngen::decode {

template <class Config>
struct Storage {
  static constexpr int kWarps = Config::kThreads / 32, kSquadWarps = Config::kSquadWarps;
  static constexpr int kWarpChannels = Config::kDimV / kSquadWarps;
  static_assert(kWarps % kSquadWarps == 0, "a head size of 512 needs 4 or 8 warps");
  using Keys = StepRows<Config, attention::Side::keys>;
  using Values = StepRows<Config, attention::Side::values>;

  struct Stage {
    typename Keys::Buffer k;
    typename Values::Buffer v;
  };
  union WarpSpace {
    Stage stages[Config::kKeyStages];
    float sums[Config::kRows][kWarpChannels];            // once the warp's last step is done
    uint32_t listed[sizeof(stages) / sizeof(uint32_t)];  // before its first
  };

  DEVICE static int holder(int squad, int channel) {
    return kSquadWarps == 1 ? squad : squad * kSquadWarps + channel / kWarpChannels;
  }
  DEVICE static int within_warp(int channel) { return kSquadWarps == 1 ? channel : channel % kWarpChannels; }
  // Every warp of a squad has a copy.
  DEVICE float* total(int squad, int row, int channel) { return &totals[holder(squad, channel)][row].x; }
  // Moves the groups of eight channels about, so that the rows of a fragment lie in different banks.
  DEVICE float* sums(int squad, int row, int channel) {
    return &warps[holder(squad, channel)].sums[row][within_warp(channel) ^ row % 4 * 8];
  }

  WarpSpace warps[kWarps];
  SwizzledTile<Config::kRows, Config::kDimQk> q;
  float4 score_shares[kSquadWarps == 1 ? 1 : 2 * kWarps * 64];  // of two steps, in turn
  float2 totals[kWarps][Config::kRows];
  Segment segments[2];  // the current one and the next
  SegmentQueue<Config> queue;
  int bad_page;  // that the current segment met, or 0
  int passes;    // the segments that a block of one tile has taken
};

}  // namespace attngen::decode
