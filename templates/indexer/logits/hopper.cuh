// Logits on Hopper: persistent blocks of three consumers, a warp that loads keys and three that write -inf
// and look for bad values. FP8 goes through the tensor cores as it is. FP4, which they lack, is widened to
// bfloat16 in registers.
#pragma once

#include "indexer/logits/audit.h"
#include "indexer/logits/hopper/consumer.cuh"
#include "indexer/logits/hopper/loader.cuh"

namespace attngen::indexer::hopper {

// Each would otherwise wait for the one before. It takes a warp.
DEVICE void prefetch_arguments(const Params& params) {
  const Problem& problem = params.problem;
  ptx::prefetch_tensor_map(params.keys);
  ptx::prefetch_tensor_map(params.scales);
  if (!problem.is_paged()) return;
  ptx::prefetch_to_l2(problem.schedule + blockIdx.x);
  const int row = problem.queries.rows * ptx::lane() / 32;
  ptx::prefetch_to_l2(problem.of_query<char>(problem.queries.lengths, row, 0));
}

template <class Config>
DEVICE void run(const Params& params) {
  constexpr int kCleaners = 3;
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes);
  static_assert(Config::kThreads == 32 * (1 + kCleaners + kConsumerWarps));
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) storage.init();
  if (threadIdx.x / 32 == 1) prefetch_arguments(params);
  __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp <= kCleaners) {
    ptx::shrink_registers<56>();
    if (warp == 0) {
      Loader<Config>(params, storage).run();
    } else {
      clean(params.problem, (warp - 1) * gridDim.x + blockIdx.x, kCleaners * gridDim.x);
      const AuditingWarp auditor{params.problem, [&] { storage.logits_written.wait(0); }};
      Audit(params.problem, auditor, warp - 1, kCleaners).run(blockIdx.x, gridDim.x);
    }
  } else {
    ptx::grow_registers<152>();
    Consumer<Config>(params, storage, warp / 4 - 1).run();
  }
}

}  // namespace attngen::indexer::hopper
