// What the kernels of latent attention are launched with.
#pragma once

#include "device/alarm.h"
#include "device/tensor_map.h"
#include "mla/schedule.h"

namespace attngen::mla {

// Combining is all waiting for memory, so it fills the card with warps. Each takes a span of a row, and has
// room in shared memory for some parts of it.
constexpr int kCombineWarps = 8, kCombineThreads = 32 * kCombineWarps, kCombineBlocksPerSm = 4;
constexpr int kSpanChannels = 256;
constexpr int kFewParts = 12, kManyParts = 16;  // many parts, or packs, leave room for one block fewer

HOST_DEVICE constexpr int span_part_bytes(int value_bytes) { return value_bytes * kSpanChannels + 32; }

// The entry points for few heads over a packed cache: the rows of their tile, and a warp's channels of the
// output.
namespace narrow {

constexpr int kRows = 16, kWarpChannels = 128;
constexpr int kThreads = 128, kBlocksPerSm = 2, kSharedBytes = 53 * 1024;

}  // namespace narrow

namespace transposed {

constexpr int kRows = 32, kWarpChannels = 64;
constexpr int kThreads = 512, kBlocksPerSm = 1, kSharedBytes = 218 * 1024;

}  // namespace transposed

// The part's weights are 2^(logit - max) and add up to `sum`, once its output is multiplied by `factor`.
// Where `max` overflows, the unscaled `max_score` tells parts apart.
struct alignas(16) PartTotal {
  float max, sum, factor, max_score;
};

// The results of split requests, by partial row. In a small batch, moving them takes as long as a good share
// of the keys, so the outputs are float16, with a power of two for each warp's share of the channels.
// A kernel for shared prefixes keeps float32.
struct Parts {
  static constexpr int kMostShares = 8;

  char* outputs;      // [rows, latent_dim], not yet normalised
  float* scales;      // [rows, kMostShares]
  PartTotal* totals;  // [rows]
  Divisor share_channels;

  static constexpr size_t row_bytes(int latent_dim, int value_bytes) {
    return latent_dim * value_bytes + kMostShares * sizeof(*scales) + sizeof(*totals);
  }
};

struct Params {
  TensorMap maps[2];  // of the first pool's two parts, if `tiled`
  bool tiled;         // a step's keys are neighbours in one page
  Problem problem;
  Schedule schedule;
  int tiles;          // of a request's rows
  int combiners;      // blocks of the combine kernel for each request that may be split
  int parts_at_once;  // for each of its warps
  Parts parts;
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
