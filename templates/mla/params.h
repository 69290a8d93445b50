// What the kernels of latent attention are launched with.
#pragma once

#include "device/alarm.h"
#include "device/tensor_map.h"
#include "mla/schedule.h"

namespace attngen::mla {

constexpr int kCombineThreads = 256, kCombineRows = 2;

// Combining is all waiting for memory. A thread loads several parts at once, which leaves room for fewer
// blocks.
struct Combiner {
  int parts_at_once, blocks_per_sm;
};
constexpr Combiner kFewParts{4, 4}, kManyParts{16, 2};

namespace narrow {

constexpr int kRows = 16;  // of the tile for few heads
constexpr int kThreads = 128, kBlocksPerSm = 2, kSharedBytes = 53 * 1024;

}  // namespace narrow

// The part's weights are 2^(logit - max) and add up to `sum`, once its output is multiplied by `factor`.
// Where `max` overflows, the unscaled `max_score` tells parts apart.
struct alignas(16) PartTotal {
  float max, sum, factor, max_score;
};

struct Params {
  TensorMap maps[2];  // of the first pool's two parts, if `tiled`
  bool tiled;         // a step's keys are neighbours in one page
  Problem problem;
  Schedule schedule;
  int tiles;          // of a request's rows
  int combiners;      // blocks of the combine kernel for each request that may be split
  float* sums;        // [slot, rows, latent_dim]: outputs of split requests, not yet normalised
  PartTotal* totals;  // [slot, rows]
  Alarm alarm;
  int plain_keys;  // that all rows must see from a step's start on, for it to need neither cap nor mask

  // All these rows together are at most two tiles for each block and, with packs, one for each request.
  HOST_DEVICE int partial_row(int slot, int row) const { return slot * problem.most_rows() + row; }
};

struct ScheduleParams {
  const int32_t* kv_lens;
  int32_t* starts;
  int requests;
};

}  // namespace attngen::mla
