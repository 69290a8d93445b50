// Hopper's asynchronous warpgroup matrix product. The instructions themselves, whose operand lists depend on
// the tile, are rendered from wgmma.cuh.j2.
#pragma once

#include <cstdint>

#include "device/options.h"

namespace attngen::ptx {

// An operand in shared memory with the 128-byte swizzle and 1024 bytes between groups of eight rows.
class Descriptor {
 public:
  // `slab_bytes` matters only where one instruction spans slabs: for an operand that is transposed.
  DEVICE explicit Descriptor(uint32_t address, uint32_t slab_bytes)
      : low_((address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16) {}
  DEVICE uint64_t at(uint32_t byte_offset) const {
    return uint64_t{0x40000040} << 32 | (low_ + byte_offset / 16);
  }

 private:
  uint32_t low_;
};

// One slice of d = a bᵀ, or with kTransposesB of a b; plus d if `accumulate`. `a` is a descriptor or four
// registers. Only the shapes that a kernel's source renders exist.
template <Dtype kDtype, bool kTransposesB, class D, class A>
__device__ void wgmma(D& d, const A& a, uint64_t b, int accumulate) = delete;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the wgmma calls around this point.
template <int kSize>
DEVICE void pin(float (&accumulator)[kSize]) {
  UNROLL
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

template <int kSize>
DEVICE void pin(int (&accumulator)[kSize]) {
  UNROLL
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(accumulator[i])::"memory");
}

}  // namespace attngen::ptx
