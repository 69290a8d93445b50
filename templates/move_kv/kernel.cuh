// Moves each sequence's accepted draft tokens to the slots that follow its prefix.
#pragma once

#include "common/chunk.h"
#include "move_kv/problem.h"

namespace attngen::move_kv {

// Where one token's bytes are and where they go. Both are null if it stays.
struct Move {
  const char* from = nullptr;
  char* to = nullptr;
};

DEVICE Move find_move(const Problem& problem, const PlaneShape& shape, char* plane, int sequence, int rank) {
  if (rank >= problem.max_accepted) return {};
  const int draft = problem.accepted.at(sequence, rank);
  const int64_t prefix = problem.prefix_lens[sequence];
  if (draft < 0 || draft == rank || prefix < 0) return {};
  const Slot from = problem.page_map.of_token(sequence, prefix + draft);
  const Slot to = problem.page_map.of_token(sequence, prefix + rank);
  if (!from.exists() || !to.exists()) return {};
  const Rows rows{plane, shape.page_stride, shape.token_stride, shape.head_stride};
  return {rows.at(from.page, from.offset, 0), rows.at(to.page, to.offset, 0)};
}

template <class Unit>
DEVICE void move_tokens(const Problem& problem, const PlaneShape& shape, char* plane, int sequence) {
  Move moves[kUnitsPerThread];
  int columns[kUnitsPerThread];
  UNROLL
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x;
    moves[i] = find_move(problem, shape, plane, sequence, problem.band.quotient(item));
    columns[i] = problem.band.remainder(item);
  }

  for (int first_column = 0; first_column < shape.units_per_token; first_column += problem.band.value) {
    Unit units[kUnitsPerThread] = {};
    Unit* destinations[kUnitsPerThread] = {};
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int column = first_column + columns[i];
      if (!moves[i].from || column >= shape.units_per_token) continue;
      const int64_t offset = shape.units_per_head.quotient(column) * shape.head_stride +
                             shape.units_per_head.remainder(column) * int{sizeof(Unit)};
      units[i] = *reinterpret_cast<const Unit*>(moves[i].from + offset);
      destinations[i] = reinterpret_cast<Unit*>(moves[i].to + offset);
    }
    // The whole block arrives: one token's source may be another's destination. Bands share no bytes.
    __syncthreads();
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (destinations[i]) *destinations[i] = units[i];
    }
  }
}

DEVICE void run(const Problem& problem) {
  const int sequence = problem.plane_count.quotient(blockIdx.x);
  const int index = problem.plane_count.remainder(blockIdx.x);
  int kind = 0;
  while (index >= problem.shapes[kind].end_plane) ++kind;
  const PlaneShape& shape = problem.shapes[kind];
  char* plane = problem.planes[index];

  switch (shape.unit_bytes) {
    case sizeof(Chunk):
      return move_tokens<Chunk>(problem, shape, plane, sequence);
    case sizeof(uint32_t):
      return move_tokens<uint32_t>(problem, shape, plane, sequence);
    default:
      return move_tokens<uint8_t>(problem, shape, plane, sequence);
  }
}

}  // namespace attngen::move_kv
