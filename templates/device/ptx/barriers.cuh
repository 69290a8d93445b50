// Synchronisation between the warps of a warp-specialised block (SM90 and later).
#pragma once

#include <cstdint>

#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::ptx {

class Mbarrier {
 public:
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  // One arrival for all that the warp's lanes have done.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's cp.async copies so far have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Keeps the phase from ending until this thread's copies so far have landed. It is no arrival: one must
  // follow.
  DEVICE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  DEVICE void wait(uint32_t phase) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "retry;}" ::"r"(address()),
        "r"(phase)
        : "memory");
  }
  DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Hands kStages buffers from producers to consumers and back. Uses of any stage count from 0.
template <int kStages>
class Pipeline {
 public:
  DEVICE void init(int producers, int consumers) {
    UNROLL
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(producers);
      empty_[i].init(consumers);
    }
  }
  DEVICE static uint32_t stage(uint32_t use) { return use % kStages; }
  DEVICE static uint32_t phase(uint32_t use) { return use / kStages % 2; }
  DEVICE Mbarrier& full(uint32_t use) { return full_[stage(use)]; }
  DEVICE Mbarrier& empty(uint32_t use) { return empty_[stage(use)]; }
  DEVICE void wait_full(uint32_t use) { full(use).wait(phase(use)); }
  DEVICE void wait_empty(uint32_t use) { empty(use).wait(phase(use) ^ 1); }
  DEVICE void release(uint32_t use) { empty_[stage(use)].arrive(); }

 private:
  Mbarrier full_[kStages], empty_[kStages];
};

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders ordinary writes to shared memory before reads by wgmma or TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barrier 0 belongs to __syncthreads.
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE bool named_barrier_any(int id, int threads, bool mine) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(int(mine))
               : "memory");
  return any;
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attngen::ptx
