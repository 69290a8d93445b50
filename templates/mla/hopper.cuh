// Latent attention on Hopper. One warpgroup keeps the queries in registers and turns keys into weights. Two
// more each keep half of the output, and load.
#pragma once

#include "mla/hopper/accumulator.cuh"
#include "mla/hopper/scorer.cuh"
#include "mla/schedule.cuh"
#include "mla/skipped_rows.cuh"

namespace attngen::mla::hopper {

// Of the 3 * 168 that the block starts with. wgmma cannot have 128 accumulators in fewer than 160.
constexpr int kScorerRegisters = 184, kAccumulatorRegisters = 160;

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes);
  static_assert(Config::kThreads == 3 * kWarpgroupThreads);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 32) {
    if (params.tiled) ptx::prefetch_tensor_map(params.maps[kLatent]);
    if (params.tiled && Config::kRopeDim) ptx::prefetch_tensor_map(params.maps[kRope]);
    storage.init();
  }
  const Share share = find_share(params, Config::kRows);
  if (threadIdx.x == 0) storage.share = share;
  __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < kWarps) {
    ptx::grow_registers<kScorerRegisters>();
    fill_skipped_rows<Config>(params, kWarps);  // while the first queries and keys are under way
    Scorer<Config>(params, storage).run();
  } else {
    ptx::shrink_registers<kAccumulatorRegisters>();
    Accumulator<Config>(params, storage, warp - kWarps).run();
  }
}

}  // namespace attngen::mla::hopper
