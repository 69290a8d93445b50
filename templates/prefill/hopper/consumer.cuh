// A consumer warpgroup attends 64 rows of each tile. While it takes the softmax of one step, the tensor cores
// multiply the weights of the step before by V, and serve the other consumers.
#pragma once

#include "prefill/hopper/storage.cuh"
#include "prefill/row_writer.cuh"
#include "ptx/wgmma.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Consumer {
 public:
  DEVICE Consumer(const Problem& problem, Storage<Config>& storage, int index)
      : problem_(problem), storage_(storage), index_(index) {}

  DEVICE void run() {
    if (index_ == Shared::kConsumers - 1) pass_turn();
    for (;; ++q_turn_) {
      storage_.q_pipeline.wait_full(q_turn_);
      const Work<Config>& work = storage_.work(q_turn_);
      if (ptx::uniform(work.is_end())) return;
      attend(work);
    }
  }

 private:
  using Shared = Storage<Config>;
  using Scores = float[Config::kKeys / 2];
  using Weights = uint32_t[Config::kKeys / 16][4];
  using Output = float[Config::kDimV / 2];

  DEVICE void attend(const Work<Config>& work) {
    const Tile& tile = work.tile;
    const int first_row = index_ * kWarpgroupRows + threadIdx.x / 32 % 4 * 16;
    const int clear_begin = ptx::uniform(tile.keys.clear_begin),
              clear_end = ptx::uniform(tile.keys.clear_end);
    int step = work.first_step(problem_);
    Scores scores;
    Weights weights;
    Output output;

    wait_for(storage_.k_pipeline, kv_turn_);
    start_scores(scores, kv_turn_);
    const attention::ScoreRules<Config, Config::kKeys> rules(problem_, tile, first_row);
    attention::OnlineSoftmax softmax(/*by_bits=*/!attention::wants_true_maximum<Config>(problem_));
    // Takes the softmax of the step's scores, once at most `pending` later products are still running, and
    // moves on.
    const auto weigh = [&](auto pending) {
      const bool needs_mask = step < clear_begin || step >= clear_end || work.has_custom_mask(problem_, step);
      const auto prepared = rules.prepare([&] { return tile.keys.span(step, Config::kKeys); }, needs_mask);
      step = work.step_after(problem_, step);
      ptx::wgmma_wait<pending.value>();
      ptx::pin(scores);
      release(storage_.k_pipeline, kv_turn_);
      if (step < 0) release(storage_.q_pipeline, q_turn_);
      rules.apply(scores, prepared);
      return softmax.update(scores, rules.to_log2());
    };
    UNROLL
    for (float& x : output) x = 0;
    weigh(std::integral_constant<int, 0>{});
    attention::pack_weights<Config::kDtype>(weights, scores);

    bool top_moved = false;
    NO_UNROLL
    while (step >= 0) {
      wait_for(storage_.k_pipeline, ++kv_turn_);
      await_turn();
      start_scores(scores, kv_turn_);
      if (top_moved) softmax.rescale(output);  // here, so that no branch delays the scores
      start_output(output, weights, kv_turn_ - 1);
      pass_turn();
      top_moved = weigh(std::integral_constant<int, 1>{});
      finish_output(output, kv_turn_ - 1);
      attention::pack_weights<Config::kDtype>(weights, scores);
    }

    if (top_moved) softmax.rescale(output);
    start_output(output, weights, kv_turn_);
    const RowWriter<Config> upper(problem_, tile, first_row, 0, softmax, rules.to_log2());
    const RowWriter<Config> lower(problem_, tile, first_row, 1, softmax, rules.to_log2());
    finish_output(output, kv_turn_++);
    upper.write(output, transpose());
    lower.write(output, transpose());
  }

  DEVICE auto transpose() const {
    if constexpr (Config::kStagesOutput) {
      return StagedTranspose(storage_.staging[threadIdx.x / 32 - 4]);
    } else {
      return ShuffleTranspose{};
    }
  }

  DEVICE void start_scores(Scores& scores, uint32_t turn) {
    // Always 0, but it keeps the compiler from hoisting all of Q's descriptors out of the loop and spilling
    // them.
    const uint32_t varying_zero = turn >> 31 << 10;
    const ptx::Descriptor q(ptx::shared_address(&storage_.q[storage_.q_pipeline.stage(q_turn_)]) +
                            index_ * kWarpgroupRows * kSlabRowBytes + varying_zero);
    const ptx::Descriptor k(ptx::shared_address(&storage_.k[storage_.k_pipeline.stage(turn)]));
    ptx::pin(scores);
    ptx::wgmma_fence();
    UNROLL
    for (int chunk = 0; chunk < Config::kDimQk / kChunkChannels; chunk += 2) {
      ptx::wgmma_shared(scores, q.at(Shared::QBuffer::offset(0, chunk)),
                        k.at(Shared::KBuffer::offset(0, chunk)), chunk > 0);
    }
    ptx::wgmma_commit();
  }

  DEVICE void start_output(Output& output, const Weights& weights, uint32_t turn) {
    wait_for(storage_.v_pipeline, turn);
    const ptx::Descriptor v(ptx::shared_address(&storage_.v[storage_.v_pipeline.stage(turn)]),
                            Shared::VBuffer::kSlabBytes);
    ptx::pin(output);
    ptx::wgmma_fence();
    UNROLL
    for (int key = 0; key < Config::kKeys; key += 16) {
      ptx::wgmma_registers(output, weights[key / 16], v.at(Shared::VBuffer::offset(key, 0)), true);
    }
    ptx::wgmma_commit();
  }

  DEVICE void finish_output(Output& output, uint32_t turn) {
    ptx::wgmma_wait<0>();
    ptx::pin(output);
    release(storage_.v_pipeline, turn);
  }

  template <class Pipeline>
  DEVICE static void wait_for(Pipeline& pipeline, uint32_t turn) {
    pipeline.wait_full(turn);
    // Plain cp.async copies arrive by themselves, so their writer never gets to fence them.
    if constexpr (!Config::kUsesTma && Config::kKvDtype == KvDtype::same) ptx::fence_async_proxy();
  }

  template <class Pipeline>
  DEVICE static void release(Pipeline& pipeline, uint32_t turn) {
    if (ptx::lane() == 0) pipeline.release(turn);
  }

  // With wider heads the tensor cores are never short of work, and taking turns only adds waiting.
  static constexpr bool kTakesTurns = Config::kDimV <= 128;

  DEVICE void await_turn() const {
    if (kTakesTurns) ptx::named_barrier_sync(kFirstTurn + index_, 2 * kWarpgroupThreads);
  }
  DEVICE void pass_turn() const {
    const int next = index_ + 1 == Shared::kConsumers ? 0 : index_ + 1;
    if (kTakesTurns) ptx::named_barrier_arrive(kFirstTurn + next, 2 * kWarpgroupThreads);
  }

  const Problem& problem_;
  Shared& storage_;
  int index_;
  uint32_t q_turn_ = 0, kv_turn_ = 0;
};

}  // namespace attngen::prefill::hopper
