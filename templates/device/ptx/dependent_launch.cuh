// Lets a kernel start while the one before it in the stream still runs. Before SM90, launches do not overlap.
#pragma once

#include "device/macros.h"

namespace attngen::ptx {

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the previous kernel has finished and its writes are visible.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that can do nothing early. Its own launch and the next one's still overlap with other work.
DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace attngen::ptx
