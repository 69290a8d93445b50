// Blackwell's tensor memory and its matrix product (SM100). A whole warp makes each call.
//
// Warp w reaches only the 32 rows from 32 * (w % 4) on. Loads and stores move 16 of them, in the layout of an
// mma.sync accumulator. The tests have a software model of this file, with the same functions.
#pragma once

#include "device/ptx/tcgen05_descriptors.h"
#include "device/ptx/tma.cuh"

namespace attngen::ptx::tcgen05 {

// Writes the address to `slot`, in shared memory. It is the block's only allocation.
DEVICE void allocate(uint32_t& slot, int columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(&slot)),
      "r"(columns)
      : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

DEVICE void deallocate(uint32_t address, int columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns)
               : "memory");
}

// These order a warp's use of tensor memory with the barrier after it, or before it.
DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

DEVICE void await(Mbarrier& barrier, uint32_t phase) {
  barrier.wait(phase);
  __syncwarp();
  fence_after_sync();
}

#define ATTNGEN_TCGEN05_MMA(kind, a_operand, a_constraint)                                 \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.cta_group::1.kind::" kind \
               " [%0], " a_operand ", %2, %3, p;}" ::"r"(d),                               \
               a_constraint(a), "l"(b), "r"(instruction), "r"(int(accumulate))             \
               : "memory")

// Starts d = a * b, plus d if `accumulate`, 32 bytes deep. `a` is in shared memory.
template <bool kIs8Bit>
DEVICE void multiply(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  if (!elect_one()) return;
  if constexpr (kIs8Bit) {
    ATTNGEN_TCGEN05_MMA("f8f6f4", "%1", "l");
  } else {
    ATTNGEN_TCGEN05_MMA("f16", "%1", "l");
  }
}

// The same with `a` in eight columns of tensor memory.
template <bool kIs8Bit>
DEVICE void multiply(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  if (!elect_one()) return;
  if constexpr (kIs8Bit) {
    ATTNGEN_TCGEN05_MMA("f8f6f4", "[%1]", "r");
  } else {
    ATTNGEN_TCGEN05_MMA("f16", "[%1]", "r");
  }
}

#undef ATTNGEN_TCGEN05_MMA

// Arrives once the products that this warp has started are complete.
DEVICE void commit(Mbarrier& barrier) {
  if (!elect_one()) return;
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address())
      : "memory");
}

#define ATTNGEN_FOUR(as, i) as(x[i]), as(x[i + 1]), as(x[i + 2]), as(x[i + 3])
#define ATTNGEN_SIXTEEN(as) \
  ATTNGEN_FOUR(as, 0), ATTNGEN_FOUR(as, 4), ATTNGEN_FOUR(as, 8), ATTNGEN_FOUR(as, 12)
#define ATTNGEN_OPERANDS "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}"

// 2 * kSize columns. The values are there only after `wait_for_load`.
template <int kSize>
DEVICE void load(float (&values)[kSize], uint32_t address) {
  UNROLL
  for (int first = 0; first < kSize; first += 16) {
    float* x = values + first;
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 " ATTNGEN_OPERANDS ", [%16];"
                 : ATTNGEN_SIXTEEN("=f")
                 : "r"(address + 2 * first)
                 : "memory");
  }
}

template <int kSize>
DEVICE void wait_for_load(float (&values)[kSize]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  UNROLL
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

template <int kSize>
DEVICE void store(uint32_t address, const float (&values)[kSize]) {
  UNROLL
  for (int first = 0; first < kSize; first += 16) {
    const float* x = values + first;
    asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32 [%16], " ATTNGEN_OPERANDS ";" ::ATTNGEN_SIXTEEN("f"),
                 "r"(address + 2 * first)
                 : "memory");
  }
}

// 2 * kSize columns of a left operand. A lane has one column in four; its words alternate between its rows.
template <int kSize>
DEVICE void store(uint32_t address, const uint32_t (&words)[kSize]) {
  UNROLL
  for (int first = 0; first < kSize; first += 16) {
    const uint32_t* x = words + first;
    asm volatile("tcgen05.st.sync.aligned.16x128b.x8.b32 [%16], " ATTNGEN_OPERANDS ";" ::ATTNGEN_SIXTEEN("r"),
                 "r"(address + 2 * first)
                 : "memory");
  }
}

#undef ATTNGEN_OPERANDS
#undef ATTNGEN_SIXTEEN
#undef ATTNGEN_FOUR

DEVICE void wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

}  // namespace attngen::ptx::tcgen05
