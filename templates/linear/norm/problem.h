// A call of the gated norm. A team of threads holds one group of channels in its registers.
#pragma once

#include "linear/bundles.h"

namespace attngen::linear::norm {

constexpr int kMostThreads = 1024;  // a team of more than a warp is a block of its own
constexpr int kHeld = 4;            // bundles of a thread
constexpr int kLargestGroup = kMostThreads * kHeld * kBundle;

struct Problem {
  Bundles x, gate, out;  // with three axes of rows, and then the channels
  Bundles weight;
  Divisor middle_rows, inner_rows, groups_of_row;
  Divisor team;  // its threads: a power of two within a warp, or whole warps
  int teams_of_block, groups, group_size;
  float eps, inverse_size;
  bool gates_first, uses_sigmoid;
  bool is_uniform;  // all are packed, and gate has the dtype of x
};

}  // namespace attngen::linear::norm
