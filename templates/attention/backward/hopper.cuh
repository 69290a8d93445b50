// The backward pass on Hopper: persistent blocks of two consumer warpgroups, and one that loads tiles and
// adds up dQ.
#pragma once

#include "attention/backward/hopper/adder.cuh"
#include "attention/backward/hopper/consumer.cuh"
#include "attention/backward/hopper/loader.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::backward::hopper {

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::Spec::shared_bytes);
  static_assert(Config::kThreads == (kConsumers + 1) * kWarpgroupThreads);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    storage.init();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_tensor_map(params.held.qk.map), ptx::prefetch_tensor_map(params.held.v.map);
    ptx::prefetch_tensor_map(params.streamed.qk.map), ptx::prefetch_tensor_map(params.streamed.v.map);
  }
  __syncthreads();
  ptx::follow_previous_kernel();

  // Judging which steps a mask hides takes more registers.
  constexpr bool kJudges = Config::kKeyRanges != Option::off || Config::kCustomMask != Option::off;
  constexpr int kPool = 504, kLoaderRegisters = kJudges ? 56 : 24;
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < 4) {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp == 0) {
      Loader<Config>(params, storage).run();
    } else if constexpr (Config::kIsFused) {
      if (ptx::elect_one()) add_query_sums<Config>(params, storage, warp - 1);
    }
  } else {
    ptx::grow_registers<(kPool - kLoaderRegisters) / kConsumers>();
    Consumer<Config>(params, storage, warp / 4 - 1).run();
  }
}

}  // namespace attngen::backward::hopper
