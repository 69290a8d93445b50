// A softmax warp turns the scores of 16 rows into weights, from the last keys to the first.
#pragma once

#include "attention/parts/scores.cuh"
#include "attention/prefill/blackwell/storage.cuh"
#include "attention/prefill/blackwell/weights.cuh"

namespace attngen::prefill::blackwell {

template <class Config>
class SoftmaxWarp {
 public:
  DEVICE SoftmaxWarp(const Problem& problem, Storage<Config>& storage, int first_row)
      : problem_(problem), storage_(storage), first_row_(first_row) {}

  DEVICE void attend(const Tile& tile, uint32_t q_use) {
    arrive_as_warp(storage_.loads.q_pipeline.empty(q_use));
    const attention::ScoreRules<Config, Config::kKeys> rules(problem_, tile, first_row_);
    Weights weights;
    NO_UNROLL
    for (int step = ptx::uniform(tile.keys.steps) - 1; step >= 0; --step, ++use_) {
      // S comes from the issuer.
      const auto mask =
          rules.mask_of_step([&] { return tile.keys.span(step, Config::kKeys); }, tile.keys.needs_mask(step));
      float scores[Config::kKeys / 2];
      storage_.scores.await_full(use_);
      tcgen05::load(scores, storage_.scores_at(use_, first_row_));
      tcgen05::wait_for_load(scores);
      arrive_as_warp(storage_.scores.empty(use_));
      rules.apply(scores, mask);

      // P = softmax(S). The correction warps rescale O by the factors.
      typename Weights::Words words;
      float factors[2];
      weights.take_softmax(words, factors, scores, rules.to_log2());
      send({{factors[0]}, {factors[1]}});

      // P goes to the issuer.
      storage_.weights.await_empty(use_);
      tcgen05::store(storage_.weights_at(use_, first_row_), words);
      tcgen05::wait_for_stores();
      arrive_as_warp(storage_.weights.full(use_));
    }
    Note last[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      last[half].total = weights.total(half, rules.to_log2(), attention::wants_true_maximum<Config>(problem_),
                                       last[half].factor);
    }
    send(last);
  }

 private:
  using Weights = std::conditional_t<Config::kIs8Bit, Fp8Weights<Config>, WideWeights<Config>>;

  DEVICE void send(const Note (&notes)[2]) {
    auto& pipeline = storage_.notes_pipeline;
    pipeline.wait_empty(note_use_);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + fragment::row(ptx::lane(), half);
      if (ptx::lane() % 4 == 0) storage_.notes[pipeline.stage(note_use_)][row] = notes[half];
    }
    arrive_as_warp(pipeline.full(note_use_++));
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  int first_row_;
  uint32_t use_ = 0, note_use_ = 0;
};

}  // namespace attngen::prefill::blackwell
