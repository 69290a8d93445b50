// Head size 512 over keys that lie in a row. Each block of a pair attends 64 of a tile's rows, and every load
// of K and V serves both. A block's first consumer takes the scores and the softmax, and hands the weights to
// the second. Each sums half the output's channels.
#pragma once

#include "attention/prefill/hopper/walk.cuh"
#include "attention/prefill/hopper/warpgroup.cuh"
#include "device/ptx/multicast.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Relay : public Warpgroup<Config> {
 public:
  using Warpgroup<Config>::Warpgroup;

  DEVICE void run() {
    this->for_each_tile([&](const Work<Config>& work) {
      UNROLL
      for (float& x : output_) x = 0;
      has_carried_ = false;
      this->index_ == 0 ? lead(work) : follow(work);
      const int first_row = this->first_row() + varying_zero(kv_use_);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        RowWriter<Config>(problem_, work.tile, first_row, half, state_.softmax, state_.to_log2, work.part())
            .write(output_, this->transpose());
      }
    });
  }

 private:
  using Base = Warpgroup<Config>;
  using Shared = Storage<Config>;
  using Base::problem_, Base::storage_, Base::q_use_, Base::kv_use_, Base::release;
  using Scores = float[Config::kKeys / 2];
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kPieces = Shared::kKeyPieces;
  static_assert(Config::kKeyStages == 2 && !Config::kSkipsSoftmax);

  DEVICE void lead(const Work<Config>& work) {
    Walk<Config> walk(problem_, work, this->first_row());
    const auto& rules = walk.rules();
    state_ = {{/*by_bits=*/!attention::wants_true_maximum<Config>(problem_)}, rules.to_log2()};

    const auto attend_step = [&](auto is_later) {
      constexpr bool kFollowsAStep = decltype(is_later)::value;
      // S = Q Kᵀ, and O += P V of the step before
      Scores scores;
      start_scores(scores);
      if constexpr (kFollowsAStep) start_previous_values();
      const int step = walk.step();
      const auto mask = walk.next_mask(this->bias_room());
      warpgroup::mma_wait<kFollowsAStep>(scores);
      release_in_both(storage_.k_pipeline, kPieces * kv_use_ + kPieces - 1);
      if (walk.is_over()) release(storage_.q_pipeline, q_use_);

      // P = softmax(S)
      rules.apply(scores, mask);
      state_.owes_rescale = state_.softmax.template update<Config::kExpectsEmptyRows>(scores, state_.to_log2);
      rules.drop(scores, mask);
      if constexpr (kFollowsAStep) finish_values(kv_use_ - 1);
      pack_weights<kDtype>(weights_, scores);
      hand_over();
      prepare_output(step, walk.step());
      ++kv_use_;
    };
    attend_step(std::false_type{});
    NO_UNROLL
    while (!walk.is_over()) attend_step(std::true_type{});
    start_previous_values();
    finish_values(kv_use_ - 1);
  }

  DEVICE void follow(const Work<Config>& work) {
    release(storage_.q_pipeline, q_use_);
    NO_UNROLL
    for (int step = work.first_step(problem_); step >= 0; ++kv_use_) {
      const int next = work.step_after(problem_, step);
      take_over();
      prepare_output(step, next);
      start_values(kv_use_);
      finish_values(kv_use_);
      step = next;
    }
  }

  // Each piece of K but the last goes back as soon as the next is under way.
  DEVICE void start_scores(Scores& scores) {
    using KBuffer = typename Shared::KBuffer;
    using QPiece = SwizzledTile<kWarpgroupRows, KBuffer::kChannels>;
    const warpgroup::Operand<QPiece> queries(storage_.q_address(0) + (varying_zero(kv_use_) << 10));
    UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t use = kPieces * kv_use_ + piece;
      storage_.k_pipeline.wait_full(use);
      warpgroup::mma_ABt<kDtype>(scores, queries.after(piece * QPiece::kBytes),
                                 warpgroup::Operand<KBuffer>(storage_.k_address(use)),
                                 /*accumulate=*/piece > 0);
      if (piece == 0) continue;
      ptx::wgmma_wait<1>();
      release_in_both(storage_.k_pipeline, use - 1);
    }
  }

  DEVICE void start_values(uint32_t step_use) {
    const uint32_t use = 2 * step_use + this->index_;
    storage_.v_pipeline.wait_full(use);
    const warpgroup::Operand<typename Shared::VBuffer, Inner::rows> values(storage_.v_address(use));
    warpgroup::mma_AB<kDtype>(output_, weights_, values, /*accumulate=*/true);
  }

  // The second consumer starts only now, so that both products run beside the next softmax.
  DEVICE void start_previous_values() {
    start_values(kv_use_ - 1);
    storage_.baton.pipeline.full(kv_use_ - 1).arrive_as_warp();
  }

  DEVICE void finish_values(uint32_t step_use) {
    warpgroup::mma_wait(output_);
    release_in_both(storage_.v_pipeline, 2 * step_use + this->index_);
  }

  // For the step's product with V.
  DEVICE void prepare_output(int step, int next) {
    if (state_.owes_rescale) state_.softmax.rescale(output_);
    if constexpr (kCarriesSums<Config>) {
      float* const carried = this->params_.schedule.carried;
      if (ends_span<Config>(step, next) && carried && (has_carried_ || next >= 0)) {
        const uint32_t thread = threadIdx.x - kWarpgroupThreads + varying_zero(kv_use_);
        state_.softmax.carry(output_, carried_place<Config>(carried, thread, 16), has_carried_, next >= 0,
                             state_.to_log2);
        has_carried_ = true;
      }
    }
  }

  DEVICE void hand_over() {
    auto& baton = storage_.baton;
    baton.pipeline.wait_empty(kv_use_);
    UNROLL
    for (int i = 0; i < Config::kKeys / 16; ++i)
      baton.weights[i][thread()] = {weights_[i][0], weights_[i][1], weights_[i][2], weights_[i][3]};
    baton.states[thread()] = state_;
  }

  DEVICE void take_over() {
    auto& baton = storage_.baton;
    baton.pipeline.wait_full(kv_use_);
    UNROLL
    for (int i = 0; i < Config::kKeys / 16; ++i) {
      const uint4 slice = baton.weights[i][thread()];
      weights_[i][0] = slice.x, weights_[i][1] = slice.y, weights_[i][2] = slice.z, weights_[i][3] = slice.w;
    }
    state_ = baton.states[thread()];
    state_.owes_rescale = ptx::uniform(state_.owes_rescale);
    baton.pipeline.empty(kv_use_).arrive_as_warp();
  }

  DEVICE static int thread() { return threadIdx.x % kWarpgroupThreads; }

  template <class Pipeline>
  DEVICE static void release_in_both(Pipeline& pipeline, uint32_t use) {
    if (ptx::lane() < 2) ptx::arrive_in_block(pipeline.empty(use), ptx::lane());
  }

  float output_[Config::kDimV / 2];          // O
  uint32_t weights_[Config::kKeys / 16][4];  // P
  typename Baton<Config>::State state_;
  bool has_carried_;
};

}  // namespace attngen::prefill::hopper
