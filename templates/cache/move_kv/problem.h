// One launch of a checked move_kv or compact_kv call, as their kernel receives it.
//
// A plane is one [pages, page_size, heads, bytes] array: a layer's keys, values or block scales. A block
// takes one sequence in one plane, and holds a band of columns of all its accepted tokens in registers.
// To compact, a block takes one head of that, and goes through its chosen tokens in order.
#pragma once

#include <cstdint>

#include "device/page_map.h"

namespace attngen::move_kv {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;                             // room for 64 registers
constexpr int kUnitsPerThread = 4;                          // a unit is one access: 16, 4 or 1 bytes
constexpr int kUnitsPerRound = kThreads * kUnitsPerThread;  // that a block reads before it writes any
constexpr int kMaxAccepted = kUnitsPerRound;                // since a round must hold a unit of each

// As many as fit in a kernel's parameters.
constexpr int kMaxPlanes = 448;
constexpr int kMaxShapes = 6;

// What a run of planes has in common. Strides are in bytes.
struct PlaneShape {
  int64_t page_stride, token_stride, head_stride;
  Divisor units_per_head;
  int units_per_token;
  int unit_bytes;  // the widest access that the planes' alignment allows
  int end_plane;   // one past the run's last plane
};

struct Problem {
  PageMap page_map;
  const int32_t* prefix_lens;
  IndexTable accepted;
  int max_accepted;  // that table's width
  Divisor band;      // units of each token that a block holds at once
  Rows chosen;       // by sequence and head, a list of tokens; null unless the call compacts
  int max_chosen;
  Divisor blocks_per_plane;  // for one sequence: its heads if the call compacts, else 1
  Divisor plane_count;
  PlaneShape shapes[kMaxShapes];
  char* planes[kMaxPlanes];
  Alarm alarm;
};

static_assert(sizeof(Problem) <= 4096, "a kernel's parameters may take 4 KB");

}  // namespace attngen::move_kv
