// Adds each step's dQ to the workspace. The tiles of keys that visit a slot do so in their order, which makes
// the sum the same in every run. A tile waits only for the one before, whose ticket was drawn earlier, so no
// block waits for one that has yet to start.
//
// Waiting, adding and passing on take longer than a step, so three warps take the jobs in turn.
#pragma once

#include "attention/backward/hopper/storage.cuh"
#include "device/ptx/bulk.cuh"

namespace attngen::backward::hopper {

template <class Config>
DEVICE void add_part(const Params& params, Storage<Config>& storage, const Item& item, int step_index,
                     uint32_t job) {
  constexpr int kBytes = Config::kPartFloats * sizeof(float);
  const Step step = step_at(item, step_index, Config::kWidth);
  const uint32_t part = job % kSumParts, slot = item.first_slot + uint32_t(step.first) / Config::kWidth;
  const uint32_t place = (slot * params.problem.forward.heads + step.head) * kSumParts + part;
  int32_t* turn = params.schedule.turns + place;
  float* sums = params.schedule.query_sums + uint64_t{place} * Config::kPartFloats;
  const uint32_t staged = ptx::shared_address(storage.query_sums[storage.sum_pipeline.stage(job)]);

  const bool follows = step.first < item.shared_end;
  if (follows) {
    while (ptx::load_acquiring(turn) != item.turn) __nanosleep(16);
  }
  storage.sum_pipeline.wait_full(job);
  follows ? ptx::bulk_add(sums, staged, kBytes) : ptx::bulk_store(sums, staged, kBytes);
  ptx::commit_stores();
  ptx::wait_for_store_sources();
  storage.sum_pipeline.release(job);
  ptx::wait_for_stores();
  // The wait is not enough: without the release, an H100 lets the next tile's sum overtake this one.
  ptx::store_releasing(turn, step.first < item.next_begin ? kNoMoreTurns : item.turn + 1);
}

// One thread of each adder calls this.
template <class Config>
DEVICE void add_query_sums(const Params& params, Storage<Config>& storage, uint32_t adder) {
  uint32_t job = adder, first_job = 0;
  for (uint32_t use = 0;; ++use) {
    storage.item_pipeline.wait_full(use);
    const Item& item = storage.item(use);
    const uint32_t jobs = kSumParts * item.steps;
    if (jobs == 0) return;
    NO_UNROLL
    for (; job - first_job < jobs; job += kAdders)
      add_part<Config>(params, storage, item, (job - first_job) / kSumParts, job);
    first_job += jobs;
    storage.item_pipeline.release(use);
  }
}

}  // namespace attngen::backward::hopper
