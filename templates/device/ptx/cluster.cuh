// The blocks of a cluster, and one another's shared memory (SM90 and later).
#pragma once

#include "device/ptx/barriers.cuh"

namespace attngen::ptx {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

DEVICE int block_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The copy that the block of that rank has of what `own` points to.
template <class T>
DEVICE T* in_block(T* own, uint32_t rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

// Every thread of the cluster takes part. No block may exit while another can still reach its memory.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where the block of that rank keeps what this block keeps at `address`.
DEVICE uint32_t address_in_block(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// The copy that the block of that rank has of this block's `own`.
DEVICE uint32_t read_in_block(const uint32_t& own, uint32_t rank) {
  uint32_t x;
  asm volatile("ld.shared::cluster.b32 %0, [%1];"
               : "=r"(x)
               : "r"(address_in_block(shared_address(&own), rank))
               : "memory");
  return x;
}

DEVICE uint4 read_in_block(const uint4& own, uint32_t rank) {
  uint4 x;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address_in_block(shared_address(&own), rank))
               : "memory");
  return x;
}

// Both addresses are from address_in_block. The 16 bytes count towards what that barrier expects.
DEVICE void store_in_block(uint32_t address, uint4 x, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          address),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(barrier)
      : "memory");
}

DEVICE void arrive_in_block(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The halves of cluster_sync. This one publishes no writes, and so needs no fence.
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

}  // namespace attngen::ptx
