// A consumer warpgroup attends 64 rows of each tile. While it takes the softmax of one step, the tensor cores
// multiply the weights of the step before by V, and serve the other consumers. Where tiles are chained, the
// step before a tile's first is the last of the tile before.
#pragma once

#include "attention/prefill/hopper/plain_rows.cuh"
#include "attention/prefill/hopper/walk.cuh"
#include "attention/prefill/hopper/warp_skipper.cuh"
#include "attention/prefill/hopper/warpgroup.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Consumer : public Warpgroup<Config> {
 public:
  using Warpgroup<Config>::Warpgroup;

  DEVICE void run() {
    this->for_each_tile([&](const Work<Config>& work) __attribute__((always_inline)) {
      attend(work);
      if (!kChains) finish(work);
    });
    if (kChains && q_use_ > 0) finish(previous_work());
    await_store();
  }

 private:
  using Base = Warpgroup<Config>;
  using Shared = Storage<Config>;
  using Base::problem_, Base::storage_, Base::q_use_, Base::kv_use_;
  using Base::queries, Base::keys, Base::release, Base::await_turn, Base::pass_turn, Base::bias_room;
  using Rules = attention::ScoreRules<Config, Config::kKeys>;
  using Softmax = OnlineSoftmax<Config::kDtype>;
  using Scores = float[Config::kKeys / 2];
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr bool kChains = Shared::kChainsTiles;
  static_assert(!(Shared::kIsPaired && Config::kSkipsSoftmax));

  // With biases a step has so much code that a second copy for the first would crowd the instruction cache.
  // Its product with V is then a dummy.
  static constexpr bool kHasOneLoop = Config::kBias != Option::off && !Config::kSkipsSoftmax;

  struct Walk : hopper::Walk<Config> {
    WarpSkipper skipper;
    FarSteps<Config> far_steps;
  };

  // A step's own product with V is left to the next. Returns whether the output must be rescaled before that.
  DEVICE bool attend_step(Walk& walk, Scores& scores, bool owes_rescale, bool is_first) {
    // S = Q Kᵀ
    const bool has_alibi = walk.rules().can_start_from_alibi();
    if (has_alibi) walk.rules().fill_with_alibi(scores, walk.span());
    Shared::wait_for(storage_.k_pipeline, kv_use_ += !is_first);
    await_turn();
    warpgroup::mma_ABt<kDtype>(scores, queries(), keys(), /*accumulate=*/has_alibi);

    // O += P V, of the step before
    if (owes_rescale) softmax_.rescale(output_);  // here, so that no branch delays the scores
    warpgroup::mma_AB<kDtype>(output_, weights_, previous_values(/*exist=*/!is_first), accumulates_);
    accumulates_ = !is_first;
    pass_turn();

    // P = softmax(S), while that product runs
    owes_rescale = take_softmax<1>(walk, scores, has_alibi);
    await_output(/*has_values=*/!is_first);
    pack_weights<kDtype>(weights_, scores);
    return owes_rescale;
  }

  // The same with skip-softmax. The two ways meet only at the end: a product that may or may not be running
  // would serialise all.
  DEVICE bool attend_or_skip_step(Walk& walk, Scores& scores, bool owes_rescale) {
    // S = Q Kᵀ
    Shared::wait_for(storage_.k_pipeline, ++kv_use_);
    this->await_turn_together();
    warpgroup::mma_ABt<kDtype>(scores, queries(), keys());
    const bool was_taken = walk.skipper.has_taken() | this->has_any_warp_taken(kv_use_ - 1);
    const auto mask = walk.next_mask(bias_room());
    const auto values = previous_values();

    const auto take_or_skip = [&](auto pending) {
      constexpr int kPending = decltype(pending)::value;
      pass_turn();
      if (!kPending) release(storage_.v_pipeline, kv_use_ - 1);
      this->template await_scores<kPending>(scores, walk.is_over());
      walk.rules().apply(scores, mask);
      walk.request_bias(bias_room());
      return walk.skipper.update(softmax_, scores, walk.rules().to_log2(), [&] {
        const bool is_taken = walk.skipper.has_taken();
        if (is_taken) this->say_taken();
        if (kPending) await_output();
        if (!is_taken) ptx::pin(scores);  // constant weights would serialise the products
        pack_weights<kDtype>(weights_, scores);
      });
    };
    if (!was_taken) return take_or_skip(std::integral_constant<int, 0>{});

    // O += P V, of the step before
    if (owes_rescale) softmax_.rescale(output_);
    warpgroup::mma_AB<kDtype>(output_, weights_, values, accumulates_);
    accumulates_ = true;
    return take_or_skip(std::integral_constant<int, 1>{});
  }

  // The same in a pair of blocks, where the product with V runs while the scores travel.
  DEVICE bool attend_paired_step(Walk& walk, Scores& scores, bool owes_rescale, bool is_first) {
    // S = Q Kᵀ, over this block's channels
    Shared::wait_for(storage_.k_pipeline, kv_use_ += !is_first);
    await_turn();
    warpgroup::mma_ABt<kDtype>(scores, queries(), keys());
    if (owes_rescale) softmax_.rescale(output_);
    const auto mask = walk.next_mask(bias_room());
    this->template await_scores<0>(scores, walk.is_over());

    // O += P V, of the step before
    warpgroup::mma_AB<kDtype>(output_, weights_, previous_values(/*exist=*/!is_first), accumulates_);
    accumulates_ = !is_first;
    pass_turn();

    // P = softmax(S + the other block's S)
    add_partners_scores(scores, this->exchange(), kv_use_);
    walk.rules().apply(scores, mask);
    walk.request_bias(bias_room());
    owes_rescale = update_softmax(walk, scores);
    walk.rules().drop(scores, mask);
    await_output(/*has_values=*/!is_first);
    pack_weights<kDtype>(weights_, scores);
    return owes_rescale;
  }

  // All of a tile's steps, but for the last product with V.
  DEVICE void attend(const Work<Config>& work) {
    Scores scores;
    if constexpr (!kHasOneLoop) start_first_step(scores);
    const Tile& tile = work.tile;
    Walk walk{{problem_, work, this->first_row()},
              {problem_.skipping.prefill_factor, tile, this->first_row()}};
    if constexpr (Config::kStagesBias) await_store(), walk.request_bias(bias_room());
    if constexpr (kHasOneLoop) {
      start_from_nothing();
    } else {
      finish_first_step(walk, scores);
    }
    if constexpr (Config::kSkipsSoftmax) walk.skipper.start(softmax_, walk.rules().to_log2());
    if constexpr (FarSteps<Config>::kExist)
      await_store(), walk.far_steps.find(problem_, tile, this->first_row(), &this->staging());
    attend_steps(walk, scores);
    if constexpr (Config::kSkipsSoftmax) walk.skipper.report(problem_.skipping);
    to_log2_ = walk.rules().to_log2();
    ++kv_use_;
  }

  DEVICE Softmax fresh_softmax() const {
    return {/*by_bits=*/!attention::wants_true_maximum<Config>(problem_)};
  }

  // The dummy product needs no zeros, but they free the registers between tiles.
  DEVICE void start_from_nothing() {
    softmax_ = fresh_softmax();
    UNROLL
    for (float& x : output_) x = 0;
    UNROLL
    for (auto& slice : weights_) slice[0] = slice[1] = slice[2] = slice[3] = 0;
    ptx::pin(output_);
  }

  DEVICE void start_first_step(Scores& scores) {
    Shared::wait_for(storage_.k_pipeline, kv_use_);
    if (kChains) await_turn();
    warpgroup::mma_ABt<kDtype>(scores, queries(), keys());
    if constexpr (kChains) {
      // Ahead of the first tile this is a dummy: a product only sometimes started would serialise all.
      warpgroup::mma_AB<kDtype>(output_, weights_, previous_values(/*exist=*/q_use_ > 0), accumulates_);
      pass_turn();
    }
  }

  DEVICE void finish_first_step(Walk& walk, Scores& scores) {
    const Softmax previous = softmax_;
    softmax_ = fresh_softmax();
    if constexpr (kChains) {
      const auto mask = walk.next_mask(bias_room());
      this->template await_scores<1>(scores, /*is_last_step=*/false);
      take_first_softmax(walk, scores, mask);
      walk.rules().drop(scores, mask);
      await_output(/*has_values=*/q_use_ > 0);
      pack_weights<kDtype>(weights_, scores);
      if (q_use_ > 0) write(previous_work(), previous);
      // Only now, as it lets the producer overwrite the previous tile's description.
      if (walk.is_over()) release(storage_.q_pipeline, q_use_);
      accumulates_ = false;
    } else {
      take_softmax<0>(walk, scores);
      pack_weights<kDtype>(weights_, scores);
      UNROLL
      for (float& x : output_) x = 0;  // this late, so that the first step has their registers
    }
  }

  DEVICE void attend_steps(Walk& walk, Scores& scores) {
    bool has_carried = false, owes_rescale = false;
    const int first_step = walk.step();
    __builtin_assume(!kHasOneLoop || !walk.is_over());
    NO_UNROLL
    while (!walk.is_over()) {
      const bool is_first = kHasOneLoop && walk.step() == first_step;
      const int step = walk.step();
      if constexpr (Shared::kIsPaired) {
        owes_rescale = attend_paired_step(walk, scores, owes_rescale, is_first);
      } else if constexpr (Config::kSkipsSoftmax) {
        owes_rescale = attend_or_skip_step(walk, scores, owes_rescale);
      } else {
        owes_rescale = attend_step(walk, scores, owes_rescale, is_first);
      }
      float* const carried = this->params_.schedule.carried;
      if constexpr (kCarriesSums<Config>) {
        if (ends_span<Config>(step, walk.step()) && carried && !is_first &&
            (has_carried || !walk.is_over())) {
          if (owes_rescale) softmax_.rescale(output_);
          const uint32_t thread = threadIdx.x - kWarpgroupThreads + varying_zero(kv_use_);
          softmax_.carry(output_, carried_place<Config>(carried, thread, 16), has_carried, !walk.is_over(),
                         walk.rules().to_log2());
          owes_rescale = false, has_carried = true;
        }
      }
    }
    if (owes_rescale) softmax_.rescale(output_);
  }

  // Takes the softmax of the step's scores, once at most kPending later products are still running. Returns
  // whether the output must be rescaled.
  template <int kPending>
  DEVICE bool take_softmax(Walk& walk, Scores& scores, bool has_alibi = false) {
    const int step = walk.step();
    const auto mask = walk.next_mask(bias_room());
    this->template await_scores<kPending>(scores, walk.is_over());
    if constexpr (Shared::kIsPaired) add_partners_scores(scores, this->exchange(), kv_use_);
    if constexpr (FarSteps<Config>::kExist && kPending > 0) {  // never a tile's first step
      if (!mask.is_masked && walk.far_steps.include(step) &&
          softmax_.update_if_steady(scores, walk.tile().scale * kLog2E,
                                    walk.far_steps.bias(step, &this->staging())))
        return false;
    }
    walk.rules().apply(scores, mask, has_alibi);
    walk.request_bias(bias_room());
    const bool owes_rescale = update_softmax(walk, scores);
    walk.rules().drop(scores, mask);
    return owes_rescale;
  }

  DEVICE bool update_softmax(const Walk& walk, Scores& scores) {
    return softmax_.template update<Config::kExpectsEmptyRows>(scores, walk.rules().to_log2());
  }

  // A tile's first step holds its last keys, which often fill no more than half of it.
  DEVICE void take_first_softmax(const Walk& walk, Scores& scores, const typename Rules::StepMask& mask) {
    constexpr int kHalf = Config::kKeys / 4;
    // Three consumers have too few registers, and skip-softmax starts with the first keys.
    if constexpr (Rules::kOnlyMasks && Shared::kConsumers < 3 && !Config::kSkipsSoftmax) {
      if (ptx::uniform(mask.is_masked && mask.span.end - mask.span.first <= Config::kKeys / 2)) {
        float lower[kHalf];
        UNROLL
        for (int i = 0; i < kHalf; ++i) lower[i] = scores[i];
        Rules::apply_mask(lower, mask);
        softmax_.update(lower, walk.rules().to_log2());
        UNROLL
        for (int i = 0; i < 2 * kHalf; ++i) scores[i] = i < kHalf ? lower[i] : 0.f;
        return;
      }
    }
    walk.rules().apply(scores, mask);
    update_softmax(walk, scores);
  }

  // Waits for V of the step before.
  DEVICE auto previous_values(bool exist = true) const {
    const uint32_t use = kv_use_ - 1;
    if (exist) Shared::wait_for(storage_.v_pipeline, use);
    return warpgroup::Operand<typename Shared::VBuffer, Inner::rows>(storage_.v_address(use));
  }

  DEVICE void await_output(bool has_values = true) {
    warpgroup::mma_wait(output_);
    if (has_values) release(storage_.v_pipeline, kv_use_ - 1);
  }

  DEVICE const Work<Config>& previous_work() const { return storage_.work(q_use_ - 1); }

  // The tile's last O += P V, and its epilogue.
  DEVICE void finish(const Work<Config>& work) {
    warpgroup::mma_AB<kDtype>(output_, weights_, previous_values(), accumulates_);
    if constexpr (Shared::kStoresByTma) {
      await_output();
      write(work, softmax_);
    } else {
      const int first_row = this->first_row() + varying_zero(kv_use_);
      const auto upper = writer(work, softmax_, first_row, 0), lower = writer(work, softmax_, first_row, 1);
      await_output();
      upper.write(output_, this->transpose());
      lower.write(output_, this->transpose());
    }
  }

  DEVICE void write(const Work<Config>& work, const Softmax& softmax) const {
    const int first_row = this->first_row() + varying_zero(kv_use_);
    if constexpr (Shared::kStoresByTma) {
      await_store();
      const bool is_written = write_plain_rows<typename Shared::StagedOutput>(
          this->params_, work, first_row, softmax, to_log2_, output_, &this->staging());
      if (__builtin_expect(is_written, true)) return;
    }
    if constexpr (kChains) {  // the next tile's weights leave no registers for both at once
      UNROLL
      for (int half = 0; half < 2; ++half)
        writer(work, softmax, first_row, half).write(output_, this->transpose());
    } else {
      const auto upper = writer(work, softmax, first_row, 0), lower = writer(work, softmax, first_row, 1);
      upper.write(output_, this->transpose());
      lower.write(output_, this->transpose());
    }
  }

  DEVICE RowWriter<Config> writer(const Work<Config>& work, const Softmax& softmax, int first_row,
                                  int half) const {
    return {problem_, work.tile, first_row, half, softmax, to_log2_, work.part()};
  }

  DEVICE static void await_store() {
    if constexpr (Shared::kStoresByTma) {
      ptx::wait_for_store_sources();
      __syncwarp();
    }
  }

  float output_[Config::kDimV / 2] = {};          // O
  uint32_t weights_[Config::kKeys / 16][4] = {};  // P
  Softmax softmax_;
  float to_log2_ = 1;
  bool accumulates_ = true;  // a chained tile's first product with V overwrites the output
};

}  // namespace attngen::prefill::hopper
