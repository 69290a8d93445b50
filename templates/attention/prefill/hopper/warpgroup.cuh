// What the 16-bit and 8-bit consumers share: a warpgroup's place in the pipelines.
#pragma once

#include "attention/parts/skipping.cuh"
#include "attention/prefill/hopper/storage.cuh"
#include "attention/prefill/params.h"

namespace attngen::prefill::hopper {

template <class Config>
class Warpgroup {
 public:
  DEVICE Warpgroup(const Params& params, Storage<Config>& storage, int index)
      : params_(params), problem_(params.problem), storage_(storage), index_(index) {}

 protected:
  using Shared = Storage<Config>;

  template <class Attend>
  DEVICE void for_each_tile(Attend attend) {
    if (index_ == Shared::kConsumers - 1) pass_turn();
    for (;; ++q_use_) {
      storage_.q_pipeline.wait_full(q_use_);
      const Work<Config>& work = storage_.work(q_use_);
      if (ptx::uniform(work.is_end())) return;
      attend(work);
    }
  }

  DEVICE int first_row() const {
    if (Shared::kSwapsScores) return (threadIdx.x / 32 - 4) * 16;  // the same, with a register less to keep
    return (Config::kRelays ? int(blockIdx.x % 2) : index_) * kWarpgroupRows + threadIdx.x / 32 % 4 * 16;
  }

  DEVICE auto& staging() const { return storage_.staging[threadIdx.x / 32 - 4]; }
  DEVICE uint32_t bias_room() const {
    return Config::kStagesBias
               ? ptx::shared_address(&storage_.staging[(threadIdx.x + varying_zero(kv_use_)) / 32 - 4])
               : 0;
  }
  DEVICE auto transpose() const {
    if constexpr (Config::kStagingBytes > 0) {
      return StagedTranspose(ptx::shared_address(&staging()));
    } else {
      return ShuffleTranspose{};
    }
  }

  DEVICE auto queries() const {
    const uint32_t own_rows = index_ * kWarpgroupRows * kSlabRowBytes;
    return warpgroup::Operand<typename Shared::QBuffer>(storage_.q_address(q_use_) + own_rows +
                                                        (varying_zero(kv_use_) << 10));
  }
  DEVICE auto keys() const {
    return warpgroup::Operand<typename Shared::KBuffer>(storage_.k_address(kv_use_));
  }

  // As mma_wait, and then gives the operands back to the producer. In a pair, it also sends the scores.
  template <int kPending, class Products>
  DEVICE void await_scores(Products& scores, bool is_last_step) {
    if constexpr (Shared::kSwapsScores) exchange().prepare(kv_use_);
    warpgroup::mma_wait<kPending>(scores);
    release(storage_.k_pipeline, kv_use_);
    if (is_last_step) release(storage_.q_pipeline, q_use_);
    if constexpr (Shared::kSwapsScores) send_scores(scores, exchange());
  }
  DEVICE auto& exchange() const { return storage_.exchanges[threadIdx.x / 32 - 4]; }

  template <class Rules>
  DEVICE bool is_negligible(attention::Skipper<1>& skipper, const float (&row_max)[2],
                            const Rules& rules) const {
    const bool needed = skipper.needs(0, row_max, rules);
    // The warp's vote tells the compiler that all lanes agree, so the loop keeps its uniform registers.
    return skipper.count(
        !__any_sync(ptx::kAllLanes, ptx::named_barrier_any(kFirstVote + index_, kWarpgroupThreads, needed)));
  }
  DEVICE void pass_over_values(uint32_t use) const {
    storage_.v_pipeline.wait_full(use);
    release(storage_.v_pipeline, use);
  }
  DEVICE void report(const attention::Skipper<1>& skipper) const {
    if (Config::kSkipsSoftmax && threadIdx.x % kWarpgroupThreads == 0) skipper.report(problem_.skipping);
  }
  DEVICE void say_taken() const {
    if (ptx::lane() == 0) storage_.last_taken[kv_use_ % 2][threadIdx.x / 32 - 4] = kv_use_;
  }
  // Of the step before, and after `await_turn_together`.
  DEVICE bool has_any_warp_taken(uint32_t use) const {
    return __any_sync(ptx::kAllLanes, storage_.last_taken[use % 2][4 * index_ + ptx::lane() % 4] == use);
  }

  template <class Pipeline>
  DEVICE static void release(Pipeline& pipeline, uint32_t use) {
    if (ptx::lane() == 0) pipeline.release(use);
  }

  // With wider heads the tensor cores are never short of work, and taking turns only adds waiting. But
  // in a pair, one consumer must multiply while the other swaps its scores.
  static constexpr bool kTakesTurns =
      Shared::kConsumers > 1 && (Config::kDimV <= 128 || Shared::kSwapsScores);

  DEVICE void await_turn() const {
    if (kTakesTurns) ptx::named_barrier_sync(kFirstTurn + index_, 2 * kWarpgroupThreads);
  }
  DEVICE void await_turn_together() const {
    kTakesTurns ? await_turn() : ptx::named_barrier_sync(kFirstVote + index_, kWarpgroupThreads);
  }
  DEVICE void pass_turn() const {
    const int next = index_ + 1 == Shared::kConsumers ? 0 : index_ + 1;
    if (kTakesTurns) ptx::named_barrier_arrive(kFirstTurn + next, 2 * kWarpgroupThreads);
  }

  const Params& params_;
  const Problem& problem_;
  Shared& storage_;
  int index_;
  uint32_t q_use_ = 0, kv_use_ = 0;
};

}  // namespace attngen::prefill::hopper
