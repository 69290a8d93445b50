// The consumer for 8-bit Q, K and V.
//
// The accumulator of an FP8 product keeps about 14 bits, so it holds one step alone, and is then added to the
// output in float32. It takes the registers of the scores, so a step's products and its softmax
// follow one another, and overlap only with the other consumer's.
#pragma once

#include "attention/prefill/hopper/fp8_softmax.cuh"
#include "attention/prefill/hopper/walk.cuh"
#include "attention/prefill/hopper/warpgroup.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Fp8Consumer : public Warpgroup<Config> {
 public:
  using Warpgroup<Config>::Warpgroup;

  DEVICE void run() {
    this->for_each_tile([&](const Work<Config>& work) { attend(work); });
  }

 private:
  DEVICE void attend(const Work<Config>& work) {
    const Tile& tile = work.tile;
    const int first_row = this->first_row();
    Walk walk(problem_, work, first_row);
    const auto& rules = walk.rules();
    walk.request_bias(this->bias_room());
    // Whatever a padding row holds, its steps are then usual, and so it has no say in how others are rounded.
    const auto to_log2 = [&](int half) {
      const bool is_real = tile.is_real(tile.query(first_row + fragment::row(ptx::lane(), half)));
      return is_real || !kFoldsScales ? rules.to_log2(half) : 0.f;
    };
    Softmax softmax(mode(), to_log2(0), to_log2(1));
    attention::Skipper<1> skipper(problem_.skipping.prefill_factor, tile, first_row);
    Output output = {};

    const auto q = queries();
    // The whole step is here: as a function of its own, it gets more instructions from the compiler.
    NO_UNROLL
    for (; !walk.is_over(); ++kv_use_) {
      // S = Q Kᵀ
      Product products[Config::kKeys / 2];
      Shared::wait_for(storage_.k_pipeline, kv_use_);
      warpgroup::mma_ABt<Config::kInputDtype>(products, q, keys());
      BlockScales<Config::kKeys> scales = {};
      if constexpr (kFoldsScales) scales = storage_.k_scales[storage_.k_pipeline.stage(kv_use_)];
      const bool folds =
          kFoldsScales && !walk.needs_mask() && rules.unit_has_query_scale() && ptx::uniform(scales.exist());
      typename Walk::StepMask mask = {};
      if (folds) {
        mask.key_scales.hold(scales.of);
      } else {
        mask = walk.mask(this->bias_room());
      }
      mask.key_scales.give(scales.of);  // so that the two share registers
      walk.advance();
      this->template await_scores<0>(products, walk.is_over());

      // P = softmax(S)
      Weights weights;
      float row_max[2];
      if (folds) scales.find_row_max(row_max, products);
      if (__builtin_expect(folds && softmax.template is_usual<!kIsInt8>(row_max), kFoldsScales)) {
        this->await_turn();
        softmax.exponentiate(weights, products, row_max, scales.of);
      } else {
        typename Softmax::Scores scores;
        UNROLL
        for (int i = 0; i < Config::kKeys / 2; ++i) scores[i] = products[i];
        rules.apply(scores, mask);
        walk.request_bias(this->bias_room());
        softmax.start_step(row_max, scores, output);
        if (Config::kSkipsSoftmax && this->is_negligible(skipper, row_max, rules)) {
          this->await_turn();
          this->pass_turn();
          this->pass_over_values(kv_use_);
          continue;
        }
        this->await_turn();
        kFoldsScales ? softmax.exponentiate_and_sum(weights, scores, row_max, {1.f})
                     : softmax.exponentiate(weights, scores, row_max, {1.f});
      }
      this->pass_turn();

      // O += P V
      add_values(output, weights, softmax);
    }

    this->report(skipper);
    scale_channels<Config>(problem_, tile, output);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      RowWriter<Config>(problem_, tile, first_row, half, softmax, softmax.to_log2(half), work.part())
          .write(output, this->transpose());
    }
  }

  using Base = Warpgroup<Config>;
  using Shared = Storage<Config>;
  using Base::problem_, Base::storage_, Base::kv_use_, Base::queries, Base::keys, Base::release;
  // With a wider V the exponentials are not what takes the time, and beside a producer that gathers there are
  // no instructions to spare.
  static constexpr bool kSparesExponentials = Config::kDimV <= 128 && Config::kUsesTma;
  using Softmax = Fp8Softmax<Config::kKeys, kSparesExponentials>;
  using Weights = typename Softmax::Weights;
  using Walk = hopper::Walk<Config, /*kUnitByRow=*/true>;
  static constexpr bool kIsInt8 = Config::kInputDtype == Dtype::int8;
  // A step that needs nothing but its BlockScales is exponentiated straight from the products.
  static constexpr bool kFoldsScales = Shared::kStagesScales;
  using Product = std::conditional_t<kIsInt8, int, float>;
  using Output = float[Config::kDimV / 2];
  static constexpr int kPartChannels = 64, kParts = Config::kDimV / kPartChannels;
  // Beside a producer that gathers, a wide output leaves registers for only one product.
  static constexpr int kPartsAtOnce = kParts == 1 || (kParts > 2 && !Config::kUsesTma) ? 1 : 2;

  DEVICE auto mode() const {
    if (enabled(Config::kFastFp8, problem_.fast_fp8)) return Softmax::Mode::fast;
    if (attention::wants_true_maximum<Config>(problem_)) return Softmax::Mode::stats;
    return Config::kReturnSoftmax != Option::off && problem_.lse.data ? Softmax::Mode::lse
                                                                      : Softmax::Mode::plain;
  }

  // From Vᵀ, in parts: one is multiplied while the other is absorbed. The last takes in the rows of ones.
  DEVICE void add_values(Output& output, const Weights& weights, Softmax& softmax) {
    float plain[kPartChannels / 2], with_sums[(kPartChannels + 8) / 2];
    storage_.v_pipeline.wait_full(kv_use_);
    const warpgroup::Operand<typename Shared::VBuffer> v(storage_.v_address(kv_use_));
    const auto start = [&](auto& product, int part) {
      // False, but if the assembler knew, it would give each product registers of its own and spill.
      const bool accumulates = part >= kPartsAtOnce && varying_zero(kv_use_);
      warpgroup::mma_ABt<Dtype::fp8>(product, weights, v.after(part * kPartChannels * kSlabRowBytes),
                                     accumulates);
    };
    const auto finish = [&](auto& product, int part) {
      part + 1 < kParts ? warpgroup::mma_wait<kPartsAtOnce - 1>(product) : warpgroup::mma_wait(product);
      if (part + 1 == kParts) release(storage_.v_pipeline, kv_use_);
      softmax.template absorb<kPartChannels / 2>(output + part * kPartChannels / 2, product);
      if (part + kPartsAtOnce < kParts) start(product, part + kPartsAtOnce);
    };
    if (kPartsAtOnce > 1) start(plain, 0);
    start(with_sums, kPartsAtOnce - 1);
    UNROLL
    for (int part = 0; part < kParts; ++part)
      (part + 1) % kPartsAtOnce ? finish(plain, part) : finish(with_sums, part);
    softmax.absorb_sums(with_sums + kPartChannels / 2);
  }
};

}  // namespace attngen::prefill::hopper
