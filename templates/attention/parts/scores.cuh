// Turns the products q.k of 16 rows into scores: 8-bit scales, softcap, then the biases, a variant, and the
// mask.
#pragma once

#include "attention/parts/biases.cuh"
#include "attention/parts/descaling.cuh"
#include "attention/parts/dropout.h"
#include "attention/parts/staged_bias.cuh"
#include "attention/parts/visibility.cuh"
#include "attention/variant/apply.cuh"
#include "device/ptx/shared.cuh"
#include "device/softmax.cuh"

namespace attngen::attention {

// Scores stay in whatever unit is cheapest: times `to_log2()` they are base-2 logits. With
// kUnitByRow, that unit takes in the row's query scale where it can, which saves multiplying each score.
template <class Config, int kKeys, bool kUnitByRow = false>
class ScoreRules {
 public:
  static constexpr int kSlots = kKeys / 4;
  using Scores = float[2 * kSlots];
  using Bits = fragment::SlotBits<kKeys>;
  // What a step needs to know of its keys.
  struct StepMask {
    KeySpan span;
    bool is_masked;
    Bits visible[2];
    KeyScales<Config, kKeys> key_scales;
    bool is_bias_staged;
    uint32_t bias_room;
    FarBias far_bias;  // only where rows are held
  };

  // `first_row` is the first of the warp's 16 rows within the tile.
  DEVICE ScoreRules(const Problem& problem, const Tile& tile, int first_row)
      : problem_(problem), band_{problem, tile, first_row} {
    if constexpr (kHoldsOptions) {
      options_ = ptx::uniform(kCap * (problem.softcap != 0) | kAlibi * bool(problem.alibi_slopes.data) |
                              kDense * (problem.bias.data || problem.query_bias.data) |
                              kTable * bool(problem.distance_bias.data));
    }
    to_log2_ = (in_nats() ? 1.f : unit()) * kLog2E;
    to_tanh_ = tile.scale * ptx::reciprocal(unit());
    to_nats_ = unit();
    if constexpr (Config::kIs8Bit) {
      UNROLL
      for (int half = 0; half < 2; ++half) query_scale_[half] = query_scale(band_, half);
    }
    if constexpr (Variant::kExists)
      variant_.start(problem, tile.sequence, band_.query(0), band_.query(1), in_nats() ? 1.f : unit());
    if (kHoldsRows) rows_[0] = find_facts(0), rows_[1] = find_facts(1);
  }

  DEVICE RowFacts facts(int half) const { return kHoldsRows ? rows_[half] : find_facts(half); }
  DEVICE const Band<Config, kKeys>& band() const { return band_; }

  DEVICE bool unit_has_query_scale() const { return kUnitByRow && !softcapping() && !adds_to_scores(); }
  DEVICE float to_log2(int half = 0) const {
    return unit_has_query_scale() ? to_log2_ * query_scale_[half] : to_log2_;
  }

  // It needs no scores, so it can be worked out while they are being computed. Without `reads_custom_mask`,
  // the caller knows that to hide nothing, or applies it itself.
  template <class SpanOfStep>
  DEVICE StepMask mask_of_step(SpanOfStep span_of_step, bool needs_mask,
                               bool reads_custom_mask = true) const {
    // Most steps of most kernels have no use for their span, and reading it would delay their softmax.
    const bool needs_span = Config::kStagesBias || Config::kDropout || adds_to_scores();
    StepMask mask = needs_mask ? partial_mask(span_of_step(), reads_custom_mask)
                               : StepMask{needs_span ? span_of_step() : KeySpan{}, false};
    if (mask.key_scales.exist(problem_)) mask.key_scales.load(problem_, band_.tile, span_of_step());
    if (kHoldsRows && distance_bias()) mask.far_bias = biases(mask.span).find_far_bias();
    return mask;
  }

  // Where no visible key follows its query, ALiBi is linear. A product that starts from it then has it at
  // half the cost.
  DEVICE bool can_start_from_alibi() const {
    return Config::kAlibi == Option::on && Config::kSoftcapping == Option::off &&
           Config::kTreeMask == Option::off && Config::kKeyRanges == Option::off &&
           problem_.window_right == 0;
  }
  DEVICE void fill_with_alibi(Scores& scores, KeySpan span) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowFacts row = facts(half);
      const float first = float(band_.key_of(span, 0) - row.position) * row.slope;
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        scores[fragment::element(half, slot)] = fmaf(fragment::column(0, slot), row.slope, first);
    }
  }

  DEVICE void apply(Scores& scores, const StepMask& mask, bool has_alibi = false) const {
    if (mask.key_scales.exist(problem_)) mask.key_scales.apply(scores);
    if (softcapping()) {
      UNROLL
      for (int i = 0; i < 2 * kSlots; ++i)
        scores[i] = ptx::tanh(scores[i] * (Config::kIs8Bit ? to_tanh_ * query_scale_[i / 2 % 2] : to_tanh_));
    } else if (Config::kIs8Bit && !unit_has_query_scale()) {
      UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) scores[i] *= query_scale_[i / 2 % 2];
    }
    if constexpr (Config::kAlibi != Option::off) {
      if (alibi() && !has_alibi) {
        const RowFacts rows[] = {facts(0), facts(1)};
        if constexpr (Config::kTreeMask == Option::off) {
          add_alibi(scores, mask.span, rows);
        } else {
          (mask.is_masked && band_.in_tree()) ? add_alibi_by_depth(scores, mask.span, rows)
                                              : add_alibi(scores, mask.span, rows);
        }
      }
    }
    if constexpr (Config::kBias != Option::off || Config::kDistanceBias != Option::off) {
      if (in_nats()) add_biases(scores, mask);
    }
    if constexpr (Variant::kExists)
      variant_.apply(problem_, band_.tile.sequence, scores, band_.key_of(mask.span, 0),
                     /*may_hide=*/!Config::kJudgesVariantMask || mask.is_masked);
    apply_mask(scores, mask);
  }

  // After the softmax, whose sum counts every weight. The tile's `v_scale` makes up for those that go.
  DEVICE void drop(Scores& weights, const StepMask& mask) const {
    if constexpr (Config::kDropout) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const Query query = band_.query(half);
        const int unhoisted = varying_zero(__float_as_uint(weights[fragment::element(half, kSlots - 1)]));
        const Dropout dropout(problem_, band_.tile.sequence.index, query.head, query.token,
                              band_.key_of(mask.span, 0) + unhoisted);
        UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          if (!dropout.keeps(0, fragment::column(0, slot))) weights[fragment::element(half, slot)] = 0;
        }
      }
    }
  }

  // Whether `apply` does no more than `apply_mask`.
  static constexpr bool kOnlyMasks = !Config::kIs8Bit && Config::kAlibi == Option::off &&
                                     Config::kSoftcapping == Option::off && Config::kBias == Option::off &&
                                     Config::kDistanceBias == Option::off && !VariantRules<Config>::kExists;

  // `scores` may be those of the step's first keys alone.
  template <int kSize>
  DEVICE static void apply_mask(float (&scores)[kSize], const StepMask& mask) {
    if (!mask.is_masked) return;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int slot = 0; slot < kSize / 2; ++slot) {
        if (!(mask.visible[half] >> slot & 1)) scores[fragment::element(half, slot)] = ATTNGEN_MINUS_INFINITY;
      }
    }
  }

 private:
  using Variant = VariantRules<Config>;

  static constexpr bool kHoldsRows =
      Config::kBias == Option::off ? Config::kAlibi != Option::off : Config::kHasRoomForRows;

  DEVICE RowFacts find_facts(int half) const {
    const Query query = band_.query(half);
    const int sequence = band_.tile.sequence.index;
    return {band_.position(half), query.head,
            alibi() ? problem_.alibi_slopes.at(sequence, query.head) * ptx::reciprocal(unit()) : 0,
            uint32_t(problem_.bias.offset(sequence, query.head, query.token) >> 4)};
  }
  DEVICE Biases<Config, kKeys> biases(KeySpan span) const { return {band_, span, facts(0), facts(1)}; }

  // A test of a held bit takes a third of the time that testing the Problem's pointers does.
  static constexpr bool kHoldsOptions = Config::kBias != Option::off && Config::kHasRoomForRows;
  static constexpr int kCap = 1, kAlibi = 2, kDense = 4, kTable = 8;
  DEVICE bool has(Option option, int bit, bool is_asked) const {
    return enabled(option, kHoldsOptions ? options_ & bit : is_asked);
  }

  DEVICE bool softcapping() const { return has(Config::kSoftcapping, kCap, problem_.softcap != 0); }
  DEVICE bool alibi() const { return has(Config::kAlibi, kAlibi, problem_.alibi_slopes.data); }
  DEVICE bool dense_bias() const {
    return has(Config::kBias, kDense, problem_.bias.data || problem_.query_bias.data);
  }
  DEVICE bool distance_bias() const {
    return has(Config::kDistanceBias, kTable, problem_.distance_bias.data);
  }

  // A score after softcapping, in nats.
  DEVICE float unit() const { return softcapping() ? problem_.softcap : band_.tile.scale; }
  DEVICE float to_nats() const { return kHoldsRows ? to_nats_ : unit(); }
  DEVICE bool in_nats() const { return dense_bias() | distance_bias(); }
  DEVICE bool adds_to_scores() const { return alibi() || in_nats() || Variant::kExists; }

  DEVICE StepMask partial_mask(KeySpan span, bool reads_custom_mask) const {
    StepMask mask{span, true};
    // The rare masks are long, and side by side for both rows they would spill.
    constexpr int kAtOnce = Config::kTreeMask == Option::off && Config::kCustomMask == Option::off ? 2 : 1;
#pragma unroll kAtOnce
    for (int half = 0; half < 2; ++half) {
      mask.visible[0] = mask.visible[1];
      const int position = !kHoldsRows ? band_.position(half) : half ? rows_[1].position : rows_[0].position;
      mask.visible[1] = Visibility(band_, half, position, span).slots(reads_custom_mask);
    }
    return mask;
  }

  DEVICE void add_alibi(Scores& scores, KeySpan span, const RowFacts (&rows)[2]) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float distance = rows[half].position - band_.key_of(span, 0);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        float& score = scores[fragment::element(half, slot)];
        score = fmaf(fabsf(distance - fragment::column(0, slot)), -rows[half].slope, score);
      }
    }
  }

  // A key's position is the number of keys before it on the row's path.
  DEVICE void add_alibi_by_depth(Scores& scores, KeySpan span, const RowFacts (&rows)[2]) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Ancestors path = band_.ancestors(half);
      const int first = span.first - band_.tile.sequence.prefix(), token = band_.query(half).token;
      int behind = rows[half].position - span.first +
                   (first > 0 ? first - path.count_before(lesser(first, token)) : 0);
      UNROLL
      for (int column = 0; column < kKeys; column += 32) {
        const uint32_t on_path = path.thirty_two_from(first + column, problem_.tree_words);
        // Shifted so that every lane finds its columns where the last lane of a quad does.
        const uint32_t aligned = on_path << (fragment::column(3, 0) - fragment::column(ptx::lane(), 0));
        UNROLL
        for (int slot = column / 4; slot < lesser(column / 4 + 8, kSlots); ++slot) {
          const int between = __popc(aligned & ((1u << (fragment::column(3, slot) - column)) - 1));
          float& score = scores[fragment::element(half, slot)];
          score = fmaf(float(between - behind), rows[half].slope, score);
        }
        behind -= __popc(on_path);
      }
    }
  }

  DEVICE void add_biases(Scores& scores, const StepMask& mask) const {
    if constexpr (Config::kBias != Option::off) {
      if (Config::kStagesBias && mask.is_bias_staged) {
        StagedBias<Config, kKeys>::add(scores, to_nats(), mask.bias_room);
      } else if (dense_bias()) {
        biases(mask.span).add_rows(scores, to_nats());
      }
    }
    if (distance_bias()) {
      const auto table = biases(mask.span);
      table.add_table(scores, dense_bias() ? 1.f : to_nats(),
                      kHoldsRows ? mask.far_bias : table.find_far_bias());
    }
  }

  const Problem& problem_;
  Band<Config, kKeys> band_;
  float to_log2_, to_tanh_, to_nats_;
  int options_;
  float query_scale_[2];
  RowFacts rows_[2];
  Variant variant_;
};

}  // namespace attngen::attention
