// Prefill on Hopper: persistent blocks of one producer warpgroup and a consumer for every 64 rows.
#pragma once

#include "attention/prefill/combine.cuh"
#include "attention/prefill/hopper/producer.cuh"
#include "attention/prefill/inspection.cuh"

namespace attngen::prefill::hopper {

// A thread of each warpgroup together may hold what they were launched with.
template <class Config>
struct RegisterSplit {
  static constexpr int kConsumers = Storage<Config>::kConsumers;
  static constexpr bool kIsNeeded = kConsumers * Config::kBlocksPerSm > 1;
  static constexpr int kPool = 512 / Config::kBlocksPerSm / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);
  static constexpr bool kConverts = Config::kKeyFormat != KvDtype::same;
  static constexpr bool kHasLittleToDo = Config::kUsesTma && !Config::kJudgesVariantMask;
  static constexpr int kProducer = kConsumers >= 3 ? 32 : kHasLittleToDo ? 40 : kConverts ? 72 : 56;
  static constexpr int kConsumer = (kPool - kProducer) / kConsumers / 8 * 8;
};

// No copy fills these rows. Their results are dropped, but a NaN in them would slow the rest of their warp.
template <class Config>
DEVICE void clear_spare_queries(Storage<Config>& storage, int first_row) {
  using QBuffer = typename Storage<Config>::QBuffer;
  if (first_row == Config::kRows) return;
  NO_UNROLL
  for (int slab = 0; slab < Config::kQueryStages * QBuffer::kSlabs; ++slab) {
    NO_UNROLL
    for (int at = first_row * kSlabRowBytes + 16 * threadIdx.x; at < QBuffer::kSlabBytes;
         at += 16 * Config::kThreads)
      ptx::store_shared(ptx::shared_address(storage.q) + slab * QBuffer::kSlabBytes + at, {});
  }
  ptx::fence_async_proxy();
}

template <class Config, class Consumer>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes);
  static_assert(Config::kThreads == (Storage<Config>::kConsumers + 1) * kWarpgroupThreads);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    storage.init(4 * storage.kConsumers, 4 * storage.kConsumers);
  } else if (threadIdx.x == 32) {
    ptx::prefetch_tensor_map(params.q);
    if (storage.kStoresByTma && params.schedule.has_plain_output) ptx::prefetch_tensor_map(params.out);
    if constexpr (Config::kUsesTma) {
      ptx::prefetch_tensor_map(params.k.map);
      ptx::prefetch_tensor_map(params.v.map);
    }
  }
  if constexpr (!Config::kRelays) clear_spare_queries(storage, params.schedule.tile_rows());
  if constexpr (Config::kIs8Bit) write_rows_of_ones(storage);
  constexpr bool kIsPaired = Storage<Config>::kIsPaired;
  kIsPaired ? ptx::cluster_sync() : __syncthreads();

  using Split = RegisterSplit<Config>;
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  // Written so, the producer's code comes first in the kernel, where it is fetched soonest.
  if (warpgroup > 0) {
    if constexpr (Split::kIsNeeded) ptx::grow_registers<Split::kConsumer>();
    if (ptx::uniform(threadIdx.x / 32) == 4 && !params.schedule.is_late)
      inspect_batch<Config>(params.problem);
    Consumer(params, storage, warpgroup - 1).run();
  } else {
    if constexpr (Split::kIsNeeded) ptx::shrink_registers<Split::kProducer>();
    Producer<Config>(params, storage).run();
  }
  if constexpr (kIsPaired) ptx::cluster_sync();  // the other block may still arrive at this one's barriers
}

}  // namespace attngen::prefill::hopper
