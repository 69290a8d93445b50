// Copies and arrivals that reach other blocks of a cluster (SM90 and later).
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/tma.cuh"

namespace attngen::ptx {

// Lands at the same address, and counts on the same barrier, in each block of the cluster whose bit is set.
DEVICE void tma_multicast(uint32_t destination, const TensorMap& map, const int (&at)[2], Mbarrier& landed,
                          uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%4, %5}], [%2], %3;" ::"r"(destination),
      "l"(&map), "r"(landed.address()), "h"(blocks), "r"(at[0]), "r"(at[1])
      : "memory");
}

DEVICE void tma_multicast(uint32_t destination, const TensorMap& map, const int (&at)[5], Mbarrier& landed,
                          uint16_t blocks, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%5, %6, %7, %8, %9}], [%2], %3, %4;" ::"r"(destination),
      "l"(&map), "r"(landed.address()), "h"(blocks), "l"(uint64_t(eviction)), "r"(at[0]), "r"(at[1]),
      "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Arrives at the copy that the block of that rank has of this block's `own`.
DEVICE void arrive_in_block(Mbarrier& own, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(own.address(), rank))
               : "memory");
}

}  // namespace attngen::ptx
