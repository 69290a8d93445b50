#pragma once

#include "attention/parts/bad_values.cuh"
#include "attention/variant/bounds.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::prefill {

// What a custom mask and a variant's mask do to each step of a walk. In a very long walk, a bit stands for
// several steps.
class StepSet {
 public:
  enum class Kind { hidden, visible, mixed, by_bits };

  // One whole warp calls this.
  template <class Config>
  DEVICE void fill(const attention::Problem& problem, attention::Tile& tile, int rows) {
    const attention::KeyWalk& keys = tile.keys;
    int shift = 0;
    while (keys.steps > 32 * kWords << shift) ++shift;
    const attention::Query first = tile.query(0), end = tile.query(rows - 1);
    const attention::Query last = {lesser(end.token, tile.sequence.q_len - 1), end.head};
    uint32_t any_live = 0;
    NO_UNROLL
    for (int word = 0; 32 * word << shift < keys.steps; ++word) {
      const int step = (32 * word + ptx::lane()) << shift;
      const bool exists = step < keys.steps && keys.end > 0;
      const attention::KeySpan highest =
          keys.span(lesser(step + (1 << shift), keys.steps) - 1, Config::kKeys);
      const int first_key = keys.span(step, Config::kKeys).first;
      const int last_key = lesser(highest.first + Config::kKeys, highest.end) - 1;
      bool is_live = exists, is_masked = false, is_by_bits = false;
      if (exists && enabled(Config::kCustomMask, problem.mask.blocks.data)) {
        const attention::MaskSummary summary =
            attention::summarize<Config::kCustomMask == Option::on ? 4 : 1>(problem.mask, tile.sequence.index,
                                                                            first, last, first_key, last_key);
        attention::check_mask_blocks(problem, tile, summary);
        is_live = summary.shows_some(), is_masked = summary.hides_some();
        is_by_bits = summary.smallest == attention::Block::by_bits;
      }
      if constexpr (Config::kJudgesVariantMask) {
        const attention::bounds::Truths shows = Config::Variant::mask_over(
            {problem.variant, tile.sequence, first, last, {first_key, is_live ? last_key : -1}});
        is_live &= shows.sometimes, is_masked |= !shows.always;
      }
      const uint32_t not_by_bits = __ballot_sync(ptx::kAllLanes, is_live && !is_by_bits);
      const uint32_t masked = __ballot_sync(ptx::kAllLanes, is_live && is_masked);
      if (ptx::lane() == 0) words_[word] = {not_by_bits, masked};
      any_live |= not_by_bits | masked;
    }
    if (ptx::lane() == 0) {
      shift_ = shift;
      if (!any_live) words_[0] = {1, 1};  // every tile takes a step
    }
  }

  // The next step down that is not hidden, or -1.
  DEVICE int before(int step) const {
    NO_UNROLL
    for (--step; step >= 0; step = ((step >> shift_) / 32 * 32 << shift_) - 1) {
      const int bit = step >> shift_;
      if (const uint32_t lower = words_[bit / 32].live() << (31 - bit % 32)) {
        return lesser(step, ((bit - __clz(lower) + 1) << shift_) - 1);
      }
    }
    return -1;
  }

  DEVICE bool is_masked(int step) const { return word_of(step).masked & bit_of(step); }

  DEVICE Kind kind_of(int step) const {
    const bool not_by_bits = word_of(step).not_by_bits & bit_of(step);
    return is_masked(step) ? (not_by_bits ? Kind::mixed : Kind::by_bits)
           : not_by_bits   ? Kind::visible
                           : Kind::hidden;
  }

 private:
  static constexpr int kWords = 64;

  // A hidden step has neither bit.
  struct Word {
    uint32_t not_by_bits;  // the custom mask does not leave all of the step to its bits
    uint32_t masked;

    DEVICE uint32_t live() const { return not_by_bits | masked; }
  };

  DEVICE const Word& word_of(int step) const { return words_[(step >> shift_) / 32]; }
  DEVICE uint32_t bit_of(int step) const { return 1u << (step >> shift_) % 32; }

  Word words_[kWords];
  int shift_;
};

}  // namespace attngen::prefill
