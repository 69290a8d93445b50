// Walks the summaries of a split request in float32, and leaves in the place of each piece's Z the state that
// the piece starts from. A block has kChainRows rows, and kChainParts threads for each channel.
#pragma once

#include "linear/elements.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

constexpr int kChainedRows = kChainRows / kChainParts;  // of a thread

// Adds S M to `next`. Each thread of a channel takes a part of M's rows, so that all of M is read at once.
DEVICE void add_mapped(float (&next)[kChainedRows], const float (&state)[kChainedRows], const float* map,
                       int key_dim) {
  static_assert(kChainRows == Channels::kCount);
  constexpr int kMostChannels = 128;  // of the delta rule
  __shared__ Channels columns[kMostChannels], products[kChainParts][kMostChannels];
  const int channel = threadIdx.x % key_dim, part = threadIdx.x / key_dim, share = key_dim / kChainParts;
  float factors[kMostChannels / kChainParts];
  UNROLL
  for (int j = 0; j < kMostChannels / kChainParts; ++j)
    factors[j] = j < share ? map[(part * share + j) * key_dim + channel] : 0;
  UNROLL
  for (int i = 0; i < kChainedRows; ++i) columns[channel].values[part * kChainedRows + i] = state[i];
  __syncthreads();

  Channels product{};
  UNROLL
  for (int j = 0; j < kMostChannels / kChainParts; ++j) {
    if (j % 4 == 0 && j >= share) break;  // key_dim is a multiple of 8
    const Channels column = columns[part * share + j];
    UNROLL
    for (int i = 0; i < kChainRows; ++i) product.values[i] += column.values[i] * factors[j];
  }
  products[part][channel] = product;
  __syncthreads();
  UNROLL
  for (int other = 0; other < kChainParts; ++other) {
    UNROLL
    for (int i = 0; i < kChainedRows; ++i)
      next[i] += products[other][channel].values[part * kChainedRows + i];
  }
}

DEVICE void chain(const Params& params) {
  const Problem& problem = params.problem;
  const Pieces& pieces = params.pieces;
  const int row_groups = problem.value_dim / kChainRows, channel = threadIdx.x % problem.key_dim;
  const int row = blockIdx.x % row_groups * kChainRows + threadIdx.x / problem.key_dim * kChainedRows;
  const int head = params.heads.remainder(blockIdx.x / row_groups);
  int slot = params.heads.quotient(blockIdx.x / row_groups);
  if (slot >= pieces.counts->split || pieces.split[slot].begin) return;
  const int read_slot = pieces.split[slot].read_slot;

  float state[kChainedRows] = {};
  UNROLL
  for (int i = 0; i < kChainedRows; ++i) {
    if (read_slot != kNoSlot) state[i] = load(problem.source, read_slot, head, row + i, channel);
  }
  NO_UNROLL
  for (;; ++slot) {
    const bool is_last = pieces.split[slot].is_last;
    float next[kChainedRows];
    UNROLL
    for (int i = 0; i < kChainedRows; ++i) {
      float& stored = *reinterpret_cast<float*>(pieces.ends.address(slot, head, row + i, channel));
      next[i] = is_last ? 0 : stored;
      stored = state[i];
    }
    if (is_last) return;

    // S = S M + Z
    const auto* map = reinterpret_cast<const float*>(pieces.maps.address(slot, head));
    const bool is_scalar = problem.mixer == Mixer::mamba2;
    if (!is_scalar) add_mapped(next, state, map, problem.key_dim);
    UNROLL
    for (int i = 0; i < kChainedRows; ++i) state[i] = is_scalar ? next[i] + state[i] * *map : next[i];
  }
}

}  // namespace attngen::linear::step
