// cp.async with a say in how long L2 keeps the bytes.
#pragma once

#include "ptx/tma.cuh"

namespace attngen::ptx {

// 16 bytes. Unless `wanted`, writes zeros and reads nothing. The hint is dropped before SM90 and after it,
// where its encoding is not known to hold.
DEVICE void copy_async(uint32_t destination, const void* source, bool wanted, Eviction eviction) {
#if __CUDA_ARCH__ == 900
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(destination),
               "l"(source), "r"(wanted ? 16 : 0), "l"(uint64_t(eviction))
               : "memory");
#else
  copy_async(destination, source, wanted);
#endif
}

// Keeps the barrier's phase from ending until this thread's cp.async copies so far have landed. It is no
// arrival: one must follow.
DEVICE void hold_for_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

}  // namespace attngen::ptx
