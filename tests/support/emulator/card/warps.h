// Instructions that the lanes of a warp execute together.
#pragma once

#include "threads.h"

namespace emulator {

void reset_warps();
void note_lane_exit();

// Returns 0 once another lane has executed the instruction. The last to arrive gets the lanes that take
// part, and their operands. Lanes that have exited take no part.
uint32_t meet(const char* instruction, uint32_t lanes, void* own, void* (&operands)[kLanes]);

// `execute(operands, lanes)` runs once for all, and may wait.
template <class Operands, class Execute>
void together(const char* instruction, uint32_t lanes, Operands& own, Execute execute) {
  Operands* operands[kLanes];
  if (const uint32_t present = meet(instruction, lanes, &own, reinterpret_cast<void*(&)[kLanes]>(operands))) {
    execute(operands, present);
    wake(own_warp(), present & ~(1u << own_lane()));
  }
}

// For instructions that need all 32 lanes.
template <class Operands, class Execute>
void as_whole_warp(const char* instruction, Operands& own, Execute execute) {
  together(instruction, kAllLanes, own, [&](Operands** operands, uint32_t present) {
    if (present != kAllLanes) fail("only lanes %08x reach %s: the others have exited", present, instruction);
    execute(operands);
  });
}

template <class Execute>
void as_whole_warp(const char* instruction, Execute execute) {
  as_whole_warp(instruction, instruction, [&](auto) { execute(); });
}

template <class Visit>
void for_each_lane(uint32_t lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

}  // namespace emulator
