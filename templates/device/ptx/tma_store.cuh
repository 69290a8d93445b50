// Copies from shared to global memory by the tensor memory accelerator (SM90 and later).
#pragma once

#include "device/ptx/tma.cuh"

namespace attngen::ptx {

// What lies outside the tensor is dropped.
DEVICE void tma_store(const TensorMap& map, const int (&at)[2], uint32_t source, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%3, %4}], [%1], %2;" ::"l"(
          &map),
      "r"(source), "l"(uint64_t(eviction)), "r"(at[0]), "r"(at[1])
      : "memory");
}

DEVICE void tma_store(const TensorMap& map, const int (&at)[4], uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
      "r"(source), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
DEVICE void wait_for_store_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace attngen::ptx
