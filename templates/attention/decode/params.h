// What the decode kernels are launched with, and how they share the workspace.
#pragma once

#include "attention/decode/schedule.h"

namespace attngen::decode {

constexpr int kCombineThreads = 256;

// A block holds parts of at most two split tiles: one that it continues, and one that it opens.
struct Partials {
  Segment* continued;  // for each block, its part of the tile that it continues; else `parts` is 0
  float* totals;       // [slot, rows, 2], as RowTotal
  float* sums;         // [slot, rows, channels]: weighted values, not yet normalised
  int rows, channels;
  int opening_slots;  // where the slots of opening parts start; 0 if no block has two

  HOST_DEVICE int64_t row_index(int block, bool opening, int row) const {
    return int64_t(block + (opening ? opening_slots : 0)) * rows + row;
  }
};

struct Params {
  Schedule schedule;
  Partials partials;
  int page_table_lines;            // of 128 bytes, to prefetch
  shared::OwnResults own_results;  // for the members of groups, in place of their output
  Problem problem;  // last, since its own end is seldom read and every line of constants is a miss
};

}  // namespace attngen::decode
