// What the kernels of latent attention are launched with.
#pragma once

#include "common/tensor_map.h"
#include "mla/schedule.h"

namespace attngen::mla {

constexpr int kCombineThreads = 256, kCombineRows = 2;

enum class Reuse { none, by_team, by_all };  // who else reads a key that a block has read

// The part's weights are 2^(logit - top) and add up to `sum`, once its weighted values are multiplied by
// `factor`.
struct alignas(16) PartTotal {
  float top, sum, factor;
};

struct Params {
  TensorMap maps[2];  // of the first pool's two parts, if `tiled`
  bool tiled;         // a step's keys are neighbours in one page
  Reuse reuse;
  Problem problem;
  Schedule schedule;
  int tiles;          // of a request's rows
  int combiners;      // blocks of the combine kernel for each request that may be split
  float* sums;        // [slot, rows, latent_dim]: weighted values of split requests, not yet normalised
  PartTotal* totals;  // [slot, rows]
  int tune[4];

  // Only several teams split requests, so all these rows together are at most two tiles for each block.
  HOST_DEVICE int partial_row(int slot, int row) const { return slot * problem.most_rows() + row; }
};

struct ScheduleParams {
  const int32_t* kv_lens;
  int32_t* starts;
  int requests;
};

}  // namespace attngen::mla
