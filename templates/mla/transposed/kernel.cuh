// Sparse attention of 17 to 32 heads over a packed cache. Both products are transposed, so that the heads are
// wgmma's columns and the keys its left operand, which comes from registers. So no 16-bit copy of a key
// passes through shared memory.
//   two loading warps   copy the rows as they are stored
//   scoring warpgroup   Sᵀ = K Qᵀ
//   two softmax warps   P = softmax(S)
//   eight output warps  Oᵀ += Vᵀ Pᵀ
#pragma once

#include "mla/schedule.cuh"
#include "mla/transposed/loader.cuh"
#include "mla/transposed/output.cuh"
#include "mla/transposed/scoring.cuh"
#include "mla/transposed/softmax.cuh"

namespace attngen::mla::transposed {

constexpr int kOutputRegisters = 160, kOtherRegisters = 96;  // of the 4 * 128 that the block starts with

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(Config::kDtype == Dtype::bf16 && Config::kLatentDim == kPackedLatent);
  constexpr int kFirstScoring = kLoadingWarps + kSoftmaxWarps, kFirstOutput = kFirstScoring + kScoringWarps;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) storage.init();
  const BlockWork work = find_work(params, kRows);
  if (threadIdx.x == 0) storage.work = work;
  __syncthreads();
  const auto play = [&](auto role) {
    NO_UNROLL
    for (int request = ptx::uniform(storage.work.first_unit); request < ptx::uniform(storage.work.end_unit);
         request += ptx::uniform(storage.work.unit_step))
      role.attend(request);
  };

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kFirstOutput) {
    ptx::grow_registers<kOutputRegisters>();
    play(OutputWarp<Config>(params, storage, warp - kFirstOutput));
  } else {
    ptx::shrink_registers<kOtherRegisters>();
    if (warp >= kFirstScoring) {
      play(ScoringWarpgroup<Config>(params.problem, storage, warp - kFirstScoring));
    } else if (warp >= kLoadingWarps) {
      play(SoftmaxWarp<Config>(params, storage, warp - kLoadingWarps));
    } else {
      play(Loader<Config>(params, storage, warp));
    }
  }
}

}  // namespace attngen::mla::transposed
