// Walks the summaries of a split request in float32, and leaves in the place of each piece's Z the state that
// the piece starts from. A thread has one channel of kChainRows rows.
#pragma once

#include "linear/elements.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

DEVICE void chain(const Params& params) {
  static_assert(kChainRows == Channels::kCount);
  __shared__ Channels columns[kThreads];  // of S; the delta rule has no more
  const Problem& problem = params.problem;
  const Pieces& pieces = params.pieces;
  const int row_groups = problem.value_dim / kChainRows, row = blockIdx.x % row_groups * kChainRows;
  const int head = params.heads.remainder(blockIdx.x / row_groups);
  int slot = params.heads.quotient(blockIdx.x / row_groups);
  if (slot >= pieces.counts->split || pieces.split[slot].begin) return;
  const int read_slot = pieces.split[slot].read_slot;

  const int channel = threadIdx.x;  // the launch has a thread for each
  Channels state{};
  UNROLL
  for (int i = 0; i < kChainRows; ++i) {
    if (read_slot != kNoSlot) state.values[i] = load(problem.source, read_slot, head, row + i, channel);
  }
  for (;; ++slot) {
    const bool is_last = pieces.split[slot].is_last;
    Channels next;
    UNROLL
    for (int i = 0; i < kChainRows; ++i) {
      float& stored = *reinterpret_cast<float*>(pieces.ends.address(slot, head, row + i, channel));
      next.values[i] = is_last ? 0 : stored;
      stored = state.values[i];
    }
    if (is_last) return;

    // S = S M + Z
    const auto* map = reinterpret_cast<const float*>(pieces.maps.address(slot, head));
    const auto add = [&](const Channels& column, float factor) {
      UNROLL
      for (int i = 0; i < kChainRows; ++i) next.values[i] += column.values[i] * factor;
    };
    if (problem.mixer == Mixer::mamba2) {
      add(state, *map);
    } else {
      __syncthreads();
      columns[channel] = state;
      __syncthreads();
#pragma unroll 32
      for (int j = 0; j < problem.key_dim; ++j) add(columns[j], map[j * problem.key_dim + channel]);
    }
    state = next;
  }
}

}  // namespace attngen::linear::step
