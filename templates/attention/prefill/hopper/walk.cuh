// A consumer warp's way through the steps of one tile. While products run, a read of shared memory takes a
// hundred cycles and a test of the Problem forty, so what every step needs is held in registers.
#pragma once

#include "attention/prefill/hopper/pattern_rows.cuh"

namespace attngen::prefill::hopper {

template <class Config, bool kUnitByRow = false>
class Walk {
 public:
  using Rules = attention::ScoreRules<Config, Config::kKeys, kUnitByRow>;
  using StepMask = typename Rules::StepMask;

  DEVICE Walk(const Problem& problem, const Work<Config>& work, int first_row)
      : problem_(problem),
        work_(work),
        step_(goes_by_chart() ? ptx::uniform(work.tile.keys.steps) - 1 : work.first_step(problem)),
        clear_begin_(ptx::uniform(work.tile.keys.clear_begin)),
        clear_end_(ptx::uniform(work.tile.keys.clear_end)),
        rules_(problem, work.tile, first_row) {
    if constexpr (kHoldsKeys) {
      const attention::KeyWalk& keys = work.tile.keys;
      keys_.begin = ptx::uniform(keys.begin), keys_.end = ptx::uniform(keys.end);
      if constexpr (Config::kRing != Option::off)
        keys_.kept_end = problem.ring.kept, keys_.kept_steps = ptx::uniform(keys.kept_steps);
    }
    if constexpr (Config::kStagesBias) stages_bias_ = ptx::uniform(StagedBias::serves(problem, keys_));
    if (goes_by_chart()) chart_from(step_), request_bits();
  }

  DEVICE const Tile& tile() const { return work_.tile; }
  DEVICE const Rules& rules() const { return rules_; }

  // The next to get its mask; negative after the last.
  DEVICE int step() const { return step_; }
  DEVICE bool is_over() const { return step_ < 0; }
  DEVICE attention::KeySpan span() const {
    __builtin_assume(step_ >= 0);
    return (kHoldsKeys ? keys_ : tile().keys).span(step_, Config::kKeys);
  }
  DEVICE bool needs_mask() const {
    return goes_by_chart() ? is(chart_.by_rules | chart_.by_bits) : is_on_an_edge(step_);
  }

  // `room` is the warp's own, for a staged bias.
  DEVICE StepMask mask(uint32_t room) const {
    StepMask mask = rules_.mask_of_step([&] { return span(); },
                                        goes_by_chart() ? is(chart_.by_rules) : is_on_an_edge(step_),
                                        is(chart_.by_blocks));
    if (BitRows<Config>::kExist && is(chart_.by_bits)) {
      UNROLL
      for (int half = 0; half < 2; ++half)
        mask.visible[half] = bit_rows_.visible(half) & (mask.is_masked ? mask.visible[half] : ~0ull);
      mask.is_masked = true, mask.span = span();
    }
    mask.is_bias_staged = stages_bias_, mask.bias_room = room;
    return mask;
  }

  DEVICE void advance() {
    if (!goes_by_chart()) return void(step_ = work_.step_after(problem_, step_));
    if (const uint32_t lower = chart_.live & (1u << step_ % 32u) - 1) {
      step_ = (step_ | 31) - __clz(lower);
    } else {
      chart_from((step_ & ~31) - 1);
    }
    request_bits();
  }

  // Gives the step's mask, and moves past it.
  DEVICE StepMask next_mask(uint32_t room) {
    const StepMask of_step = mask(room);
    advance();
    return of_step;
  }

  // For the next step, once the scores of the one before have theirs.
  DEVICE void request_bias(uint32_t room) const {
    if constexpr (Config::kStagesBias) {
      if (stages_bias_ & !is_over())
        StagedBias::request(problem_, room, rules_.facts(0), rules_.facts(1), span());
    }
  }

 private:
  using StagedBias = attention::StagedBias<Config, Config::kKeys>;

  // A bit for each of 32 steps. Each lane works out one, so that a step only has its own to test.
  struct Chart {
    uint32_t live;
    uint32_t by_rules;   // ScoreRules finds what it hides
    uint32_t by_blocks;  // and reads the custom mask for that
    uint32_t by_bits;    // BitRows has all that the custom mask hides
  };

  // Other kernels need a step's span only on the edges.
  static constexpr bool kHoldsKeys =
      Config::kAlibi != Option::off || Config::kBias != Option::off || Config::kCustomMask != Option::off;

  DEVICE bool goes_by_chart() const {
    return (Config::kCustomMask != Option::off || Config::kJudgesVariantMask) &&
           !work_.starts_at_zero(problem_);
  }
  DEVICE bool is(uint32_t steps) const { return steps & 1u << step_ % 32u; }
  DEVICE bool is_on_an_edge(int step) const { return step < clear_begin_ || step >= clear_end_; }

  // Moves to the first live step from `last` down.
  DEVICE void chart_from(int last) {
    NO_UNROLL
    for (chart_ = {}; last >= 0; last = (last & ~31) - 1) {
      const int step = (last & ~31) + ptx::lane();
      StepSet::Kind kind = work_.is_sparse(problem_) ? work_.steps.kind_of(step) : StepSet::Kind::visible;
      if (step > last) kind = StepSet::Kind::hidden;
      const bool by_bits = BitRows<Config>::kExist && kind == StepSet::Kind::by_bits &&
                           problem_.mask.bits.data && keys_.span(step, Config::kKeys).first % 32 == 0;
      const bool by_blocks = kind >= StepSet::Kind::mixed && !by_bits;
      const auto vote = [](bool holds) { return __ballot_sync(ptx::kAllLanes, holds); };
      chart_ = {vote(kind != StepSet::Kind::hidden), vote(by_blocks || is_on_an_edge(step)), vote(by_blocks),
                vote(by_bits)};
      if (chart_.live) break;
    }
    step_ = last < 0 ? -1 : (last | 31) - __clz(chart_.live);
  }

  DEVICE void request_bits() {
    if constexpr (BitRows<Config>::kExist) {
      if (is(chart_.by_bits)) bit_rows_.request(problem_, tile(), rules_.band().first_row, span().first);
    }
  }

  const Problem& problem_;
  const Work<Config>& work_;
  int step_;
  int clear_begin_, clear_end_;
  Rules rules_;
  attention::KeyWalk keys_ = {};
  Chart chart_ = {};
  BitRows<Config> bit_rows_;
  bool stages_bias_ = false;
};

}  // namespace attngen::prefill::hopper
