// The last launch of a step: tokens, log-probabilities and cache indirection follow their parents. A thread
// reads a position of every beam before it writes any, so this works in place.
#pragma once

#include "generation/beam_search/problem.h"

namespace attngen::beam_search {

using Extension = Decision::Extension;

// One position of all beams of a request, kept in this thread's own part of shared memory.
template <class T>
class Column {
 public:
  DEVICE Column(uint32_t* storage, const Table<T>& table, int slot, int width, int position)
      : values_(reinterpret_cast<T*>(storage) + threadIdx.x),
        slot_(slot),
        width_(width),
        position_(position) {
#pragma unroll 8
    for (int beam = 0; beam < width; ++beam) at(beam) = table(slot, beam, position);
  }

  DEVICE T& at(int beam) const { return values_[beam * kReorderThreads]; }

  // At the newest position, gives each sequence its `newest`; before, what its parent has.
  DEVICE void write(const Table<T>& table, const Extension* extensions, T Extension::* newest) const {
    for (int i = 0; i < width_; ++i) {
      const Extension& extension = extensions[i];
      if (extension.parent >= 0)
        table(slot_, i, position_) = newest ? extension.*newest : at(extension.parent);
    }
  }

 private:
  T* values_;
  int slot_, width_, position_;
};

DEVICE void reorder(const Step& step) {
  __shared__ uint32_t storage[kMaxBeams * kReorderThreads];
  __shared__ Extension beams[kMaxBeams], hypotheses[kMaxBeams];
  __shared__ bool uses_cache[kMaxBeams];
  const State& state = step.state;
  const int row = blockIdx.x / step.reorder_blocks, width = state.width, own = threadIdx.x;
  const Decision& decision = step.decisions[row];
  const int newest = decision.position, slot = step.slot_of(row);
  if (newest < 0) return;
  if (own < width) {
    beams[own] = decision.beams[own];
    hypotheses[own] = state.hypotheses.tokens ? decision.hypotheses[own] : Extension{-1};
    uses_cache[own] = !(step.finished(slot, own) & kEndToken);
  }
  const bool has_hypotheses = __syncthreads_or(own < width && hypotheses[own].parent >= 0);
  const int prompt = lesser(state.prompt_length(slot), newest);
  const int first = blockIdx.x % step.reorder_blocks * kReorderThreads + own;
  const int stride = step.reorder_blocks * kReorderThreads;

  for (int position = first + (has_hypotheses ? 0 : prompt); position <= newest; position += stride) {
    const auto follow = [&](const auto& table, const auto& hypothesis_table, auto field) {
      const Column column(storage, table, slot, width, position);
      if (position != newest) field = nullptr;
      if (has_hypotheses && hypothesis_table) column.write(hypothesis_table, hypotheses, field);
      if (position >= prompt) column.write(table, beams, field);
    };
    follow(state.beams.tokens, state.hypotheses.tokens, &Extension::token);
    if (state.beams.log_probs)
      follow(state.beams.log_probs, state.hypotheses.log_probs, &Extension::log_prob);
  }

  for (int cache_slot = first; cache_slot < lesser(step.cache_slots, newest + 1); cache_slot += stride) {
    const int position = newest_token_in(cache_slot, newest, step.ring);
    if (position < prompt) continue;
    const Column column(storage, step.indirection, slot, width, cache_slot);
    for (int beam = 0; beam < width; ++beam)
      if (uses_cache[beam])
        step.next_indirection(slot, beam, cache_slot) =
            position == newest ? beam : column.at(beams[beam].parent);
  }
}

}  // namespace attngen::beam_search
