#pragma once

#include "attention/parts/bad_values.cuh"
#include "attention/prefill/schedule.h"
#include "device/ptx/warp.cuh"

namespace attngen::prefill {

// The steps of a walk that a custom mask does not wholly hide. In a very long walk, a bit stands for several.
class StepSet {
 public:
  // One whole warp calls this.
  DEVICE void fill(const Problem& problem, Tile& tile, int rows, int width) {
    const attention::KeyWalk& keys = tile.keys;
    int shift = 0;
    while (keys.steps > 32 * kWords << shift) ++shift;
    const attention::Query first = tile.query(0), end = tile.query(rows - 1);
    const attention::Query last = {lesser(end.token, tile.sequence.q_len - 1), end.head};
    uint32_t any_live = 0;
    NO_UNROLL
    for (int word = 0; 32 * word << shift < keys.steps; ++word) {
      const int step = (32 * word + ptx::lane()) << shift;
      attention::MaskSummary summary{true};
      if (step < keys.steps && keys.end > 0) {
        const attention::KeySpan highest = keys.span(lesser(step + (1 << shift), keys.steps) - 1, width);
        summary =
            attention::summarize(problem.mask, tile.sequence.index, first, last, keys.span(step, width).first,
                                 lesser(highest.first + width, highest.end) - 1);
        attention::check_mask_blocks(problem, tile, summary);
      }
      const uint32_t live = __ballot_sync(ptx::kAllLanes, summary.shows_some());
      const uint32_t masked = __ballot_sync(ptx::kAllLanes, summary.hides_some);
      if (ptx::lane() == 0) live_[word] = live, masked_[word] = masked;
      any_live |= live;
    }
    if (ptx::lane() == 0) {
      shift_ = shift;
      if (!any_live) live_[0] = 1;  // every tile takes a step
    }
  }

  // -1 if there is none.
  DEVICE int before(int step) const {
    NO_UNROLL
    for (--step; step >= 0; step = ((step >> shift_) / 32 * 32 << shift_) - 1) {
      const int bit = step >> shift_;
      if (const uint32_t lower = live_[bit / 32] << (31 - bit % 32)) {
        return lesser(step, ((bit - __clz(lower) + 1) << shift_) - 1);
      }
    }
    return -1;
  }
  DEVICE bool is_masked(int step) const {
    return masked_[(step >> shift_) / 32] >> (step >> shift_) % 32 & 1;
  }

 private:
  static constexpr int kWords = 64;

  uint32_t live_[kWords], masked_[kWords];
  int shift_;
};

struct PlainOutput {
  int rows;                // 0 if the tile needs more than an output in the type of its queries
  int first_token, outer;  // of the sequence
};

// A tile and the steps to take, from the last keys to the first. It lives in shared memory. Skip-softmax
// takes the first keys ahead of the others, as they often hold the row maximum.
template <class Config>
struct Work {
  using Result = PartResult<Config::kRows, Config::kTileBlocks * Config::kDimV>;

  PlainOutput plain;
  bool has_many_successors;  // so that drawing the next tile early cannot unbalance the blocks
  Tile tile;                 // 16 bytes in, where a step's span takes the fewest loads
  Result* result;            // null unless this is a part of a split tile
  int bad_page;              // that a loader met, or 0
  StepSet steps;             // filled only under a custom mask

  DEVICE static bool is_sparse(const Problem& problem) {
    return enabled(Config::kCustomMask, problem.mask.blocks.data);
  }
  DEVICE static bool starts_at_zero(const Problem& problem) {
    return Config::kSkipsSoftmax && !is_sparse(problem);
  }

  DEVICE void find_plain_output(const Problem& problem, const Schedule& schedule) {
    const attention::Sequence& sequence = tile.sequence;
    const bool is_plain = schedule.has_plain_output && !(Config::kSplitsKeys && result);
    plain = {
        is_plain ? lesser(sequence.q_len, sequence.q_rows) * tile.packed_heads.value - tile.first_row : 0,
        sequence.q_first, problem.cu_seqlens_q ? 0 : sequence.index};
  }

  DEVICE Result* const* part() const { return Config::kSplitsKeys ? &result : nullptr; }
  DEVICE bool is_end() const { return tile.keys.steps == 0; }
  // Both return -1 when the walk is over. All lanes must agree on `step`.
  DEVICE int first_step(const Problem& problem) const {
    return starts_at_zero(problem) ? 0 : step_after(problem, ptx::uniform(tile.keys.steps));
  }
  DEVICE int step_after(const Problem& problem, int step) const {
    if (starts_at_zero(problem)) {
      const int next = (step ? step : ptx::uniform(tile.keys.steps)) - 1;
      return next ? next : -1;
    }
    return is_sparse(problem) ? ptx::uniform(steps.before(step)) : step - 1;
  }
  DEVICE bool has_ended_a_span(const Problem& problem, int step) const {
    if (starts_at_zero(problem)) return step > 0 && tile.keys.steps > kSpanSteps;
    return (first_step(problem) ^ step) & -kSpanSteps;
  }
  DEVICE bool has_custom_mask(const Problem& problem, int step) const {
    return is_sparse(problem) && ptx::uniform(steps.is_masked(step));
  }
};

}  // namespace attngen::prefill
