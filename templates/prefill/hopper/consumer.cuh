// A consumer warpgroup attends 64 rows of each tile. While it takes the softmax of one step, the tensor cores
// multiply the weights of the step before by V, and serve the other consumers.
#pragma once

#include "prefill/hopper/warpgroup.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Consumer : public Warpgroup<Config> {
 public:
  using Warpgroup<Config>::Warpgroup;

  DEVICE void attend(const Work<Config>& work) {
    const Tile& tile = work.tile;
    const int first_row = this->first_row();
    const int clear_begin = ptx::uniform(tile.keys.clear_begin),
              clear_end = ptx::uniform(tile.keys.clear_end);
    int step = work.first_step(problem_);
    Scores scores;
    Weights weights;
    Output output;

    wait_for(storage_.k_pipeline, kv_turn_);
    this->start_scores(scores);
    const attention::ScoreRules<Config, Config::kKeys> rules(problem_, tile, first_row);
    attention::OnlineSoftmax softmax(/*by_bits=*/!attention::wants_true_maximum<Config>(problem_));
    attention::Skipper<1> skipper(problem_.skipping.prefill_factor, tile, first_row);
    bool skipped = false;
    // Takes the softmax of the step's scores, once at most `pending` later products are still running, and
    // moves on.
    const auto weigh = [&](auto pending) {
      const bool needs_mask = step < clear_begin || step >= clear_end || work.has_custom_mask(problem_, step);
      const auto prepared = rules.prepare([&] { return tile.keys.span(step, Config::kKeys); }, needs_mask);
      step = work.step_after(problem_, step);
      this->template finish_scores<pending.value>(scores, step < 0);
      rules.apply(scores, prepared);
      if constexpr (Config::kSkipsSoftmax) {
        float peaks[2];
        attention::find_peaks(peaks, scores);
        skipped = this->is_negligible(skipper, peaks, rules);
        return !skipped && softmax.update(scores, rules.to_log2(), peaks);
      } else {
        return softmax.update(scores, rules.to_log2());
      }
    };
    UNROLL
    for (float& x : output) x = 0;
    weigh(std::integral_constant<int, 0>{});
    attention::pack_weights<Config::kDtype>(weights, scores);

    bool top_moved = false;
    NO_UNROLL
    while (step >= 0) {
      wait_for(storage_.k_pipeline, ++kv_turn_);
      this->await_turn();
      this->start_scores(scores);
      if (top_moved) softmax.rescale(output);  // here, so that no branch delays the scores
      start_output(output, weights, kv_turn_ - 1);
      this->pass_turn();
      top_moved = weigh(std::integral_constant<int, 1>{});
      finish_output(output, kv_turn_ - 1);
      // A skipped step leaves no product to overlap, and one that is only sometimes started would serialise
      // all.
      NO_UNROLL
      while (skipped && step >= 0) {
        this->pass_over_values();
        wait_for(storage_.k_pipeline, ++kv_turn_);
        this->await_turn();
        this->start_scores(scores);
        this->pass_turn();
        top_moved = weigh(std::integral_constant<int, 0>{});
      }
      attention::pack_weights<Config::kDtype>(weights, scores);
    }

    if (skipped) {
      UNROLL
      for (int i = 0; i < Config::kKeys / 4; ++i) weights[i / 4][i % 4] = 0;
    }
    this->report(skipper);
    if (top_moved) softmax.rescale(output);
    start_output(output, weights, kv_turn_);
    const RowWriter<Config> upper(problem_, tile, first_row, 0, softmax, rules.to_log2());
    const RowWriter<Config> lower(problem_, tile, first_row, 1, softmax, rules.to_log2());
    finish_output(output, kv_turn_++);
    upper.write(output, this->transpose());
    lower.write(output, this->transpose());
  }

 private:
  using Base = Warpgroup<Config>;
  using Shared = Storage<Config>;
  using Base::problem_, Base::storage_, Base::kv_turn_, Base::wait_for, Base::release;
  using Scores = float[Config::kKeys / 2];
  using Weights = uint32_t[Config::kKeys / 16][4];
  using Output = float[Config::kDimV / 2];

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
};

}  // namespace attngen::prefill::hopper
