// Copies by the tensor memory accelerator (SM90 and later). Coordinates are innermost first.
#pragma once

#include "device/ptx/barriers.cuh"
#include "device/tensor_map.h"

namespace attngen::ptx {

// Encodings of createpolicy.fractional with a fraction of 1.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12f0000000000000,
  last = 0x14f0000000000000
};

// True in one lane of a converged warp. Unlike a test of the lane number, the compiler knows that.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <int kRank>
DEVICE void tma_load(uint32_t destination, const TensorMap& map, const int (&at)[kRank], Mbarrier& landed,
                     Eviction eviction) {
  static_assert(2 <= kRank && kRank <= 5);
#define ATTNGEN_LOAD(rank, coordinates, ...)                                                         \
  if constexpr (kRank == rank)                                                                       \
  asm volatile(                                                                                      \
      "cp.async.bulk.tensor." #rank                                                                  \
      "d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, " coordinates \
      "], [%2], %3;" ::"r"(destination),                                                             \
      "l"(&map), "r"(landed.address()), "l"(uint64_t(eviction)), __VA_ARGS__                         \
      : "memory")
  ATTNGEN_LOAD(2, "{%4, %5}", "r"(at[0]), "r"(at[1]));
  ATTNGEN_LOAD(3, "{%4, %5, %6}", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  ATTNGEN_LOAD(4, "{%4, %5, %6, %7}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  ATTNGEN_LOAD(5, "{%4, %5, %6, %7, %8}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef ATTNGEN_LOAD
}

DEVICE void tma_prefetch_to_l2(const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

}  // namespace attngen::ptx
