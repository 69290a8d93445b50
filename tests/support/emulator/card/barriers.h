// Named barriers, mbarriers, and the registers that warps wait for.
#pragma once

#include "ordering.h"

namespace emulator {

struct Mbarrier {
  int arrivals, missing_arrivals, missing_bytes = 0;
  uint32_t phase = 0;
  Knowledge arriving{}, completed{};
  WaitList waiting{};

  void arrive();
  void count_bytes(int bytes);
};

Mbarrier& mbarrier_at(uint32_t address);

void reset_barriers();
void note_warp_exit();
std::string describe_mbarriers();

}  // namespace emulator
