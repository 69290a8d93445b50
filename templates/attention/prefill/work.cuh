#pragma once

#include "attention/prefill/schedule.h"
#include "attention/prefill/step_set.cuh"

namespace attngen::prefill {

struct PlainOutput {
  int rows;                // 0 unless the tile has an output in the type of its queries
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
  StepSet steps;             // filled only if it is sparse

  DEVICE static bool is_sparse(const Problem& problem) {
    return Config::kJudgesVariantMask || enabled(Config::kCustomMask, problem.mask.blocks.data);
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
