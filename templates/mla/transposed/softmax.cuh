// A warp that turns the scores of a band of heads into weights.
#pragma once

#include "mla/epilogue.cuh"
#include "mla/transposed/storage.cuh"

namespace attngen::mla::transposed {

template <class Config>
class SoftmaxWarp {
 public:
  DEVICE SoftmaxWarp(const Params& params, Storage<Config>& storage, int warp)
      : params_(params), storage_(storage), first_row_(warp * kBandRows) {}

  DEVICE void attend(int request) {
    OnlineSoftmax<Dtype::bf16> softmax;
    Note notes[kLoadingWarps];
    NO_UNROLL
    do {
      storage_.loaded.wait_full(use_);
      UNROLL
      for (int i = 0; i < kLoadingWarps; ++i) notes[i] = storage_.note(use_, i);
      storage_.loaded.empty(use_).arrive_as_warp();
      Scores scores;
      read(scores);

      // S = tanh(S scale / softcap), and -inf for the keys that are absent
      cap_scores<Config>(params_.problem, scores);
      if ((notes[0].present & notes[1].present) != ~0u) {
        UNROLL
        for (int i = 0; i < 2 * kLoadingWarps; ++i)
          mask_keys(scores + i / 2 * 16, ptx::lane(), i % 2, notes[i / 2].present, 32);
      }
      // P = 2^(to_log2 * S - max). The output warps get P, and the factors 2^(old max - new max).
      float factors[] = {1, 1, 1, 1};
      if (softmax.update(scores, params_.problem.to_log2)) softmax.rescale(factors);
      storage_.weighed.wait_empty(weighings_);
      store_weights(scores);
      publish({factors[0], factors[2]});
      ++use_;
    } while (!ptx::uniform(notes[0].ends_segment));

    const float2 factors = end_rows<Config>(params_, request, notes[0].slot, first_row_, ptx::lane(), softmax,
                                            notes[0].is_bad | notes[1].is_bad, ptx::lane() % 4 == 0);
    storage_.weighed.wait_empty(weighings_);
    publish(factors);
  }

 private:
  using Scores = float[kStepKeys / 2];

  DEVICE int row(int half) const { return first_row_ + fragment::row(ptx::lane(), half); }

  DEVICE void read(Scores& scores) const {
    storage_.scored.wait_full(use_);
    UNROLL
    for (int i = 0; i < kStepKeys / 2; i += 2) {
      const float* pair = &storage_.scores[row(i / 2 % 2)][fragment::column(ptx::lane(), i / 4 * 2)];
      const float2 both = *reinterpret_cast<const float2*>(pair);
      scores[i] = both.x, scores[i + 1] = both.y;
    }
    storage_.scored.empty(use_).arrive_as_warp();
  }

  DEVICE void store_weights(const Scores& weights) const {
    uint32_t operands[kStepKeys / 16][4];
    pack_weights<Dtype::bf16>(operands, weights);
    const warp::Operand<Slab> band{ptx::shared_address(&storage_.weights[weighings_ % 2]), first_row_};
    UNROLL
    for (int i = 0; i < kStepKeys / 16; ++i)
      ptx::store_matrices(Slab::advance(band.down_first(), 0, 2 * i), operands[i]);
    ptx::fence_async_proxy();
  }

  DEVICE void publish(float2 factors) {
    if (ptx::lane() % 4 < 2)
      storage_.factors[weighings_ % 2][row(ptx::lane() % 2)] = ptx::lane() % 2 ? factors.y : factors.x;
    storage_.weighed.full(weighings_++).arrive_as_warp();
  }

  const Params& params_;
  Storage<Config>& storage_;
  int first_row_;
  uint32_t use_ = 0, weighings_ = 0;  // of `loaded` and `scored`, and of `weighed`
};

}  // namespace attngen::mla::transposed
