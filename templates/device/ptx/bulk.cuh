// Copies and sums of contiguous bytes by the tensor memory accelerator (SM90 and later), and the counters
// that order them between blocks. Addresses and sizes are multiples of 16 bytes.
#pragma once

#include "device/ptx/tma_store.cuh"

namespace attngen::ptx {

DEVICE void bulk_load(uint32_t destination, const void* source, int bytes, Mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(landed.address())
      : "memory");
}

DEVICE void bulk_store(void* destination, uint32_t source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination), "r"(source),
               "r"(bytes)
               : "memory");
}

DEVICE void bulk_add(float* destination, uint32_t source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
      "r"(source), "r"(bytes)
      : "memory");
}

// Returns once this thread's committed stores have been made.
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void tma_prefetch_to_l2(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

DEVICE int load_acquiring(const int32_t* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

DEVICE void store_releasing(int32_t* counter, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

}  // namespace attngen::ptx
