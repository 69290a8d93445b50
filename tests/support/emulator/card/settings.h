#pragma once

namespace emulator {

struct Settings {
  int sm, multiprocessors;
  int seed;    // of the order of blocks, warps and lanes
  int early;   // copies land as they are issued, rather than as late as they may
  int races;   // report accesses to shared memory that no barrier orders
  int bounds;  // report accesses to global memory outside the call's tensors
  int waits;   // report those before wait_for_previous_kernel, which many kernels make on purpose
};

inline Settings settings;

}  // namespace emulator
