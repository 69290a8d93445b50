// Prefill on Blackwell: persistent blocks of five warpgroups. One loads, two take the softmax, one corrects
// and writes the output, and a warp of the last issues the matrix products, whose results stay in tensor
// memory. A step thus passes through three kinds of warp:
//
//   S = Q Kᵀ (issuer)  →  P = softmax(S) (softmax)  →  O *= factor (correction)  →  O += P V (issuer)
#pragma once

#include "attention/prefill/blackwell/correction.cuh"
#include "attention/prefill/blackwell/issuer.cuh"
#include "attention/prefill/blackwell/softmax.cuh"
#include "attention/prefill/hopper/producer.cuh"
#include "attention/prefill/inspection.cuh"

namespace attngen::prefill::blackwell {

using hopper::Params;

constexpr int kIssuerWarp = 16;

// A thread of each warpgroup together may hold the 5 * 96 registers that they were launched with.
constexpr int kLoadingRegisters = 56, kSoftmaxRegisters = 136, kCorrectionRegisters = 112,
              kIssuingRegisters = 40;

template <class Config, class Role>
DEVICE void play(Role role, hopper::Storage<Config>& loads) {
  for (uint32_t use = 0;; ++use) {
    loads.q_pipeline.wait_full(use);
    const Work<Config>& work = loads.work(use);
    if (ptx::uniform(work.is_end())) return;
    role.attend(work.tile, use);
  }
}

DEVICE void sync_block() {
  tcgen05::fence_before_sync();
  __syncthreads();
  tcgen05::fence_after_sync();
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes && Config::kThreads == 5 * kWarpgroupThreads);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  const int warp = ptx::uniform(threadIdx.x / 32), warpgroup = warp / 4;
  if (threadIdx.x == 32) storage.init();
  if (warp == kIssuerWarp) tcgen05::allocate(storage.tensor_memory, storage.kColumns);
  sync_block();

  const int first_row = warp % 4 * 32;  // of those that this warp can reach
  if (warpgroup == 0) {
    ptx::shrink_registers<kLoadingRegisters>();
    hopper::Producer<Config>(params, storage.loads).run();
  } else if (warpgroup <= 2) {
    ptx::grow_registers<kSoftmaxRegisters>();
    play(SoftmaxWarp<Config>(params.problem, storage, first_row + 16 * (warpgroup - 1)), storage.loads);
  } else if (warpgroup == 3) {
    ptx::grow_registers<kCorrectionRegisters>();
    if (first_row == 0 && !params.schedule.is_late) inspect_batch<Config>(params.problem);
    play(CorrectionWarp<Config>(params.problem, storage, first_row), storage.loads);
  } else {
    ptx::shrink_registers<kIssuingRegisters>();
    if (warp == kIssuerWarp) play(Issuer<Config>(storage), storage.loads);
  }

  sync_block();
  if (warp == kIssuerWarp) tcgen05::deallocate(storage.tensor_memory, storage.kColumns);
}

}  // namespace attngen::prefill::blackwell
