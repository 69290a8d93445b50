// Latent attention on Hopper. V is the latent channels of K, so one stage of keys serves both products.
//   softmax warpgroup       keeps Q in registers:            S = Q Kᵀ,  P = softmax(S)
//   two output warpgroups   each keep half of O's channels:  O += P V,  and refill the stage
#pragma once

#include "mla/hopper/output.cuh"
#include "mla/hopper/softmax.cuh"
#include "mla/schedule.cuh"
#include "mla/skipped_rows.cuh"

namespace attngen::mla::hopper {

// Of the 3 * 168 that the block starts with. wgmma cannot have 128 accumulators in fewer than 160.
constexpr int kSoftmaxRegisters = 184, kOutputRegisters = 160;

// A small call waits for these in turn, once it knows its work. Each block takes a few lines of one request.
DEVICE void prefetch_lengths_and_pages(const Problem& problem) {
  constexpr int kLineEntries = 32;
  if (problem.sparse || problem.requests == 0) return;
  const int request = blockIdx.x % problem.requests;
  const int entry = (blockIdx.x / problem.requests * 32 + ptx::lane()) * kLineEntries;
  if (ptx::lane() == 0) ptx::prefetch_to_l2(problem.kv_lens + request);
  if (entry < problem.pools[0].page_size.quotient(problem.pools[0].room))
    ptx::prefetch_to_l2(problem.entries(0, request) + entry);
}

template <class Config>
DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 32) {
    if (params.tiled) ptx::prefetch_tensor_map(params.maps[kLatent]);
    if (params.tiled && Config::kRopeDim) ptx::prefetch_tensor_map(params.maps[kRope]);
    storage.init();
  }
  if (threadIdx.x / 32 == 2) prefetch_lengths_and_pages(params.problem);
  const BlockWork work = find_work(params, kRows);
  if (threadIdx.x == 0) storage.work = work;
  __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < kWarps) {
    ptx::grow_registers<kSoftmaxRegisters>();
    fill_skipped_rows<Config>(params, kWarps);  // while the first queries and keys are under way
    SoftmaxWarpgroup<Config>(params, storage).run();
  } else {
    ptx::shrink_registers<kOutputRegisters>();
    OutputWarpgroup<Config>(params, storage, warp - kWarps).run();
  }
}

}  // namespace attngen::mla::hopper
