// Copies and arrivals that reach other blocks of a cluster (SM90 and later).
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/tma.cuh"

namespace attngen::ptx {

// Lands at the same address, and counts on the same barrier, in each block of the cluster whose bit is set.
template <int kRank>
DEVICE void tma_multicast(uint32_t destination, const TensorMap& map, const int (&at)[kRank],
                          Mbarrier& landed, uint16_t blocks, Eviction eviction = Eviction::normal) {
  static_assert(kRank == 2 || kRank == 5);
#define ATTNGEN_MULTICAST(rank, coordinates, ...)                                                         \
  if constexpr (kRank == rank)                                                                            \
  asm volatile("cp.async.bulk.tensor." #rank                                                              \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint " \
               "[%0], [%1, " coordinates "], [%2], %3, %4;" ::"r"(destination),                           \
               "l"(&map), "r"(landed.address()), "h"(blocks), "l"(uint64_t(eviction)), __VA_ARGS__        \
               : "memory")
  ATTNGEN_MULTICAST(2, "{%5, %6}", "r"(at[0]), "r"(at[1]));
  ATTNGEN_MULTICAST(5, "{%5, %6, %7, %8, %9}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef ATTNGEN_MULTICAST
}

// Arrives at the copy that the block of that rank has of this block's `own`.
DEVICE void arrive_in_block(Mbarrier& own, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(own.address(), rank))
               : "memory");
}

}  // namespace attngen::ptx
