// Turns a step's two products, Q Kᵀ and dP = dO Vᵀ, into the weights and the gradient of the scores:
//
//   P = exp(S - LSE)    dS = P ⊙ (dP - δ)
//
// Where keys are held, all four are transposed.
#pragma once

#include "attention/backward/marks.cuh"
#include "attention/backward/statistics.cuh"

namespace attngen::backward {

template <class Config>
class ScoreGradients {
 public:
  using Scores = float[Config::kWidth / 2];

  DEVICE explicit ScoreGradients(const Patch<Config>& patch)
      : patch_(patch), problem_(patch.problem), marks_(patch), has_coarse_rows_(patch.item.has_coarse_rows) {}

  // `scores` become P, without what dropout drops, and `gradients` go from dP to dS. Those are not touched
  // before `await_gradients()`.
  template <class Statistics, class Await>
  DEVICE void apply(Scores& scores, Scores& gradients, const Statistics& statistics,
                    Await await_gradients) const {
    weigh(scores, gradients, statistics, [&] {
      await_gradients();
      subtract_delta(gradients, statistics);
    });
  }

  // The two halves of that. This one turns dP into dP - δ,
  template <class Statistics>
  DEVICE void subtract_delta(Scores& gradients, const Statistics& statistics) const {
    if constexpr (Config::kDropout != Option::off) {
      if (drops()) drop(gradients, ptx::rounded_reciprocal(1 - problem_.dropout));
    }
    statistics.for_each(Statistic::delta, [&](int i, float delta) { gradients[i] -= delta; });
  }

  // and this one makes P, and multiplies what `fill_gradients()` leaves in `gradients` as dS needs.
  template <class Statistics, class Fill>
  DEVICE void weigh(Scores& scores, Scores& gradients, const Statistics& statistics,
                    Fill fill_gradients) const {
    if constexpr (kCapsGradients) fill_gradients();
    const float to_log2 = cap_and_bias(scores, gradients) * kLog2E;
    if constexpr (Config::kIsCrowded) mask(scores, ATTNGEN_MINUS_INFINITY);
    if (has_coarse_rows_) {
      // The maximum comes from other instructions, whose sums need not end in the same bit.
      statistics.for_each(Statistic::maximum, [&](int i, float maximum) {
        scores[i] = fminf(scores[i] - maximum, maximum != 0 ? 0.f : -ATTNGEN_MINUS_INFINITY);
      });
    }
    statistics.for_each(Statistic::lse,
                        [&](int i, float lse) { scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -lse)); });
    // Here, the branch also keeps the compiler from waiting for the gradients before the exponentials.
    if constexpr (!Config::kIsCrowded) mask(scores, 0);
    if constexpr (Config::kNeedsDs) {
      if constexpr (!kCapsGradients) fill_gradients();
      UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) gradients[i] *= scores[i];
    }
    if constexpr (Config::kSumsValues && Config::kDropout != Option::off) {
      if (drops()) drop(scores, 1.f);
    }
  }

  // For a kernel that needs only S, which is -inf where hidden. Returns the unit of S, in nats.
  DEVICE float make_scores(Scores& products) const {
    static_assert(!kCapsGradients);
    const float unit = cap_and_bias(products, products);
    mask(products, ATTNGEN_MINUS_INFINITY);
    return unit;
  }

 private:
  static constexpr int kSlots = Patch<Config>::kSlots;
  // The cap's derivative has nowhere to wait but in the gradients.
  static constexpr bool kCapsGradients =
      Config::kNeedsDs && Config::kGoesThroughCap && Config::kSoftcapping != Option::off;
  static constexpr bool kHasBiases = Config::kBias != Option::off || Config::kDistanceBias != Option::off;

  template <class Visit>
  DEVICE static void for_each(Visit visit) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) visit(half, slot, fragment::element(half, slot));
    }
  }

  // Returns the scores' unit, in nats.
  DEVICE float cap_and_bias(Scores& scores, Scores& gradients) const {
    float unit = problem_.scale;
    if (enabled(Config::kSoftcapping, problem_.softcap != 0)) {
      const float to_tanh = unit * ptx::reciprocal(problem_.softcap);
      unit = problem_.softcap;
      UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) {
        scores[i] = ptx::tanh(scores[i] * to_tanh);
        if constexpr (kCapsGradients) gradients[i] *= fmaf(-scores[i], scores[i], 1.f);
      }
    }
    if constexpr (Config::kAlibi != Option::off || kHasBiases) add_biases(scores, unit);
    return unit;
  }

  DEVICE void mask(Scores& values, float hidden) const {
    if (!patch_.step.is_masked) return;
    for_each([&](int half, int slot, int i) {
      if (!(marks_.visible[half] >> slot & 1)) values[i] = hidden;
    });
  }

  DEVICE bool drops() const { return enabled(Config::kDropout, problem_.dropout != 0); }
  DEVICE void drop(Scores& values, float factor) const {
    for_each([&](int half, int slot, int i) {
      values[i] = marks_.kept[half] >> slot & 1 ? values[i] * factor : 0.f;
    });
  }

  // Where there are any, the scores' unit becomes 1.
  DEVICE void add_biases(Scores& scores, float& unit) const {
    const bool alibi = enabled(Config::kAlibi, problem_.alibi_slopes.data);
    const bool dense = enabled(Config::kBias, problem_.bias.data);
    const bool by_distance = enabled(Config::kDistanceBias, problem_.distance_bias.data);
    if (!alibi && !dense && !by_distance) return;
    const float slope = alibi ? problem_.alibi_slopes.at(patch_.item.sequence.index, patch_.step.head) : 0.f;
    const float ahead[] = {float(patch_.ahead(0)), float(patch_.ahead(1))};
    for_each([&](int half, int slot, int i) {
      scores[i] = fmaf(fabsf(ahead[half] + Patch<Config>::further(slot)), -slope, scores[i] * unit);
    });
    unit = 1;
    if constexpr (Config::kDistanceBias != Option::off) {
      if (by_distance) add_distance_bias(scores);
    }
    if constexpr (Config::kBias != Option::off) {
      if (dense && problem_.bias_is_fp32) add_dense_bias<float>(scores);
      if (dense && !problem_.bias_is_fp32) add_dense_bias<uint16_t>(scores);
    }
  }

  DEVICE void add_distance_bias(Scores& scores) const {
    const attention::DistanceBias& table = problem_.distance_bias;
    const float* middle = table.data + patch_.step.head * table.head_stride + table.reach;
    const int ahead[] = {patch_.ahead(0), patch_.ahead(1)};
    for_each([&](int half, int slot, int i) {
      scores[i] +=
          __ldg(middle + clamp(ahead[half] + Patch<Config>::further(slot), -table.reach, table.reach));
    });
  }

  // What lies outside the rows in use is not read.
  template <class T>
  DEVICE void add_dense_bias(Scores& scores) const {
    const Matrices& bias = problem_.bias;
    const Item& item = patch_.item;
    const int64_t key_stride = bias.columns == 1 ? 0 : sizeof(T);
    const int64_t stride = Config::kHoldsKeys ? bias.row_stride : key_stride;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const char* first = bias.data + item.sequence.index * bias.sequence_stride +
                          patch_.step.head * bias.head_stride + patch_.token(half, 0) * bias.row_stride +
                          patch_.key(half, 0) * key_stride;
      const int columns = patch_.held(half) < item.first + item.count ? item.end - patch_.streamed(0) : 0;
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const int column = fragment::column(0, slot);
        const T value = column < columns ? __ldg(reinterpret_cast<const T*>(first + column * stride)) : T{};
        if constexpr (sizeof(T) == 4) {
          scores[fragment::element(half, slot)] += value;
        } else {
          scores[fragment::element(half, slot)] += ptx::unpack<Config::kDtype>(value).x;
        }
      }
    }
  }

  Patch<Config> patch_;
  const attention::Problem& problem_;
  Marks<Config> marks_;
  bool has_coarse_rows_;  // read while the products are still being computed
};

}  // namespace attngen::backward
