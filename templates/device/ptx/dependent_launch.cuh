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

}  // namespace attngen::ptx
