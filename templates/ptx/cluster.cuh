// The blocks of a cluster, and one another's shared memory (SM90 and later).
#pragma once

#include "ptx/barriers.cuh"

namespace attngen::ptx {

DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster takes part. No block may exit while another can still reach its memory.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where the block of that rank keeps what this block keeps at `address`.
DEVICE uint32_t address_in_block(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

DEVICE void arrive_in_block(Mbarrier& barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(barrier.address(), rank))
               : "memory");
}

}  // namespace attngen::ptx
