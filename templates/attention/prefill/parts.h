// A call with too few tiles to fill the chip attends each tile's keys in parts, which a second kernel
// combines.
#pragma once

#include "attention/parts/tile.h"

namespace attngen::prefill {

constexpr int kCombineThreads = 256;
constexpr int kMostParts = 32;
constexpr int kFewestPartSteps = 4;  // a shorter part saves less than combining costs

// What the combine kernel must know of a tile. It lies in the workspace.
struct SplitTile {
  attention::Tile tile;
  int parts;             // 0 if there is nothing to combine
  const float* results;  // a PartResult for each part
  int rows, channels;    // of a PartResult
};

struct Parts {
  Divisor most;       // for each tile
  SplitTile* splits;  // for each tile; null unless the host has split the call
  float* results;     // a PartResult for each possible part
  bool are_kept;      // even a tile's only part is left to the combine kernel
};

// What a ticket stands for.
struct Cut {
  int tile;  // in order
  int part = 0, most_parts = 1;
  int split = -1, result = 0;  // indices in the workspace; -1 for a tile that is surely whole
};

// Weighted values, not yet normalised, and then each row's RowTotal.
template <int kRows, int kChannels>
struct PartResult {
  float sums[kRows][kChannels];
  float totals[kRows][2];
};

HOST_DEVICE constexpr int part_result_floats(int rows, int channels) { return rows * (channels + 2); }

// The host knows only a bound on the length, so the count is settled on the device.
HOST_DEVICE int parts_of(const attention::KeyWalk& walk, int most) {
  return clamp((walk.steps - walk.kept_steps) / kFewestPartSteps, 1, most);
}

// The first part also takes the kept tokens.
HOST_DEVICE attention::KeyWalk part_of(const attention::KeyWalk& walk, int part, int parts, int width) {
  const int steps = walk.steps - walk.kept_steps;
  const auto start = [&](int index) { return index ? walk.kept_steps + steps * index / parts : 0; };
  return walk.cut(start(part), start(part + 1), width);
}

// The steps of a call's tiles, at most.
struct StepRange {
  int shortest, longest;
};

// The count of parts with which `blocks` blocks should be done first. Times are in steps.
inline int best_part_count(int64_t tiles, StepRange steps, int blocks) {
  constexpr int kMostWaves = 4;  // which bounds the workspace
  constexpr float kPartCost = 4, kCombineCost = 3, kLeastGain = 1.1f;
  const auto time = [&](int parts) {
    const float waves = float(tiles * parts) / blocks, whole_waves = ceil_div<int64_t>(tiles * parts, blocks);
    const float busiest = greater(greater<float>(steps.longest, whole_waves * steps.shortest),
                                  waves * (steps.shortest + steps.longest) / 2);
    return busiest / parts + (parts > 1 ? whole_waves * kPartCost + kCombineCost : 0);
  };
  const int64_t most =
      lesser<int64_t>(lesser(kMostParts, steps.longest / kFewestPartSteps), kMostWaves * blocks / tiles);
  int best = 1;
  float best_time = time(1) / kLeastGain;
  for (int parts = 2; parts <= most; ++parts) {
    if (const float shorter = time(parts); shorter < best_time) best = parts, best_time = shorter;
  }
  return best;
}

}  // namespace attngen::prefill
