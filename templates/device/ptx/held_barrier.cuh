// Lets cp.async copies hold back a barrier that counts warps, not threads (SM90 and later).
#pragma once

#include "device/ptx/barriers.cuh"

namespace attngen::ptx {

// Keeps the barrier's phase from ending until this thread's copies so far have landed. It is no arrival: one
// must follow.
DEVICE void hold_for_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace attngen::ptx
