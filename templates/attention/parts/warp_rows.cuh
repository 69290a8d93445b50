// Attention of one warp's query rows on mma.sync, a step at a time.
#pragma once

#include "attention/parts/output.cuh"
#include "attention/parts/skipping.cuh"
#include "device/products.cuh"
#include "device/ptx/shared.cuh"

namespace attngen::attention {

// The warp has kBands bands of 16 rows (one or two), which share each read of K and V from shared memory.
// It sums kChannels of the output.
template <class Config, int kBands, int kKeys, int kChannels = Config::kDimV>
class WarpRows {
 public:
  DEVICE WarpRows(const Problem& problem, const Tile& tile, int first_row)
      : first_row_(first_row),
        rules_{{problem, tile, first_row}, {problem, tile, first_row + 16 * (kBands - 1)}} {}

  // S = Q Kᵀ, for a caller with a product of its own, which adds to the scores of all bands.
  template <class Product>
  DEVICE void multiply_keys_by(Product product) {
    UNROLL
    for (auto& band : scores_) {
      UNROLL
      for (float& score : band) score = 0;
    }
    product(scores_);
  }

  template <class QBuffer, class KBuffer>
  DEVICE void multiply_keys(const QBuffer& queries, const KBuffer& keys) {
    multiply_keys_by([&](auto& scores) {
      warp::mma_ABt<Config::kDtype, kBands>([&](int band) { return scores[band]; },
                                            warp::Operand<QBuffer>{ptx::shared_address(&queries), first_row_},
                                            warp::Operand<KBuffer>{ptx::shared_address(&keys)});
    });
  }

  template <class SpanOfStep>
  DEVICE void apply_rules(SpanOfStep span_of_step, bool needs_mask) {
    if constexpr (Config::kDropout) span_ = span_of_step();
    apply_masks([&](const auto& rules) { return rules.mask_of_step(span_of_step, needs_mask); });
  }

  // The same, for a caller that makes each band's StepMask itself.
  template <class MaskOf>
  DEVICE void apply_masks(MaskOf mask_of) {
    UNROLL
    for (int band = 0; band < kBands; ++band) rules_[band].apply(scores_[band], mask_of(rules_[band]));
  }

  DEVICE bool is_negligible(Skipper<kBands>& skipper) const {
    if constexpr (!Config::kSkipsSoftmax) return false;
    bool needed = false;
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      float row_max[2];
      find_row_max(row_max, scores_[band]);
      needed |= skipper.needs(band, row_max, rules_[band]);
    }
    return skipper.count(!__any_sync(ptx::kAllLanes, needed));
  }

  // P = softmax(S)
  DEVICE void take_softmax() {
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      if (softmax_[band].template update<Config::kExpectsEmptyRows>(scores_[band], to_log2()))
        softmax_[band].rescale(output_[band]);
      if constexpr (Config::kDropout) rules_[band].drop(scores_[band], {span_});
      pack_weights<Config::kDtype>(weights_[band], scores_[band]);
    }
  }

  // O += P V
  template <class Product>
  DEVICE void multiply_values_by(Product product) {
    product(output_, weights_);
  }

  template <class VBuffer>
  DEVICE void multiply_values(const VBuffer& values) {
    warp::mma_AB<Config::kDtype>(output_, weights_, warp::Operand<VBuffer>{ptx::shared_address(&values)});
  }

  // `saved` has `band_floats` for each band.
  DEVICE void carry(float* saved, int band_floats, bool takes, bool leaves) {
    UNROLL
    for (int band = 0; band < kBands; ++band)
      softmax_[band].carry(output_[band], saved + band * band_floats, takes, leaves, to_log2());
  }

  DEVICE float to_log2() const { return rules_[0].to_log2(); }
  DEVICE const auto& softmax(int band) const { return softmax_[band]; }
  DEVICE auto& output(int band) { return output_[band]; }
  DEVICE const auto& output(int band) const { return output_[band]; }

 private:
  static_assert(kBands == 1 || kBands == 2);

  int first_row_;
  KeySpan span_;  // of the step, for dropout
  ScoreRules<Config, kKeys> rules_[2];
  OnlineSoftmax<Config::kDtype> softmax_[kBands];
  float scores_[kBands][kKeys / 2];
  uint32_t weights_[kBands][kKeys / 16][4];
  float output_[kBands][kChannels / 2] = {};
};

}  // namespace attngen::attention
