// Prefill on Hopper: persistent blocks of one producer warpgroup and a consumer for every 64 rows.
#pragma once

#include "prefill/hopper/producer.cuh"

namespace attngen::prefill::hopper {

// A thread of each warpgroup together may hold what they were launched with.
template <class Config>
struct RegisterSplit {
  static constexpr int kConsumers = Storage<Config>::kConsumers;
  static constexpr bool kIsNeeded = kConsumers > 1;
  static constexpr int kPool = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);
  static constexpr bool kConverts = Config::kKeyFormat != KvDtype::same;
  static constexpr int kProducer = kConsumers == 3 ? 32 : Config::kUsesTma ? 40 : kConverts ? 72 : 56;
  static constexpr int kConsumer = (kPool - kProducer) / kConsumers / 8 * 8;
};

template <class Config, class Consumer>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes);
  static_assert(Config::kThreads == (Storage<Config>::kConsumers + 1) * kWarpgroupThreads);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x < 32) {
    storage.queue.take_first(params.problem, params.schedule, storage.work(0));
  } else if (threadIdx.x == 32) {
    ptx::prefetch_tensor_map(params.q);
    if constexpr (Config::kUsesTma) {
      ptx::prefetch_tensor_map(params.k.map);
      ptx::prefetch_tensor_map(params.v.map);
    }
    storage.init(4 * storage.kConsumers, 4 * storage.kConsumers);
  }
  if constexpr (Config::kIs8Bit) write_rows_of_ones(storage);
  __syncthreads();

  using Split = RegisterSplit<Config>;
  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    if constexpr (Split::kIsNeeded) ptx::shrink_registers<Split::kProducer>();
    Producer<Config>(params, storage).run();
  } else {
    if constexpr (Split::kIsNeeded) ptx::grow_registers<Split::kConsumer>();
    Consumer consumer(params.problem, storage, warpgroup - 1);
    consumer.for_each_tile([&](const Work<Config>& work) { consumer.attend(work); });
  }
}

}  // namespace attngen::prefill::hopper
