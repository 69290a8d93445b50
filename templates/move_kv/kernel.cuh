// Moves each sequence's accepted draft tokens to the slots that follow its prefix, or each head's chosen
// tokens to the front.
#pragma once

#include "common/chunk.h"
#include "move_kv/problem.h"

namespace attngen::move_kv {

// Where one token's bytes are and where they go. Both are null if it stays.
struct Move {
  const char* from = nullptr;
  char* to = nullptr;
};

// One sequence's tokens in one plane, or in one head of it.
struct Tokens {
  const PageMap& page_map;
  const PlaneShape& shape;
  char* data;
  int sequence;

  DEVICE Move move(int64_t source, int64_t destination) const {
    const Slot from = page_map.of_token(sequence, source), to = page_map.of_token(sequence, destination);
    if (!from.exists() || !to.exists()) return {};
    const Rows rows{data, shape.page_stride, shape.token_stride, 0};
    return {rows.at(from.page, from.offset, 0), rows.at(to.page, to.offset, 0)};
  }
};

// A thread's units on their way. The whole block reads before it writes, as one token's source may be
// another's destination.
template <class Unit>
struct Round {
  Unit units[kUnitsPerThread] = {};
  Unit* destinations[kUnitsPerThread] = {};

  DEVICE void read(int i, const Move& move, int64_t offset) {
    if (!move.from) return;
    units[i] = *reinterpret_cast<const Unit*>(move.from + offset);
    destinations[i] = reinterpret_cast<Unit*>(move.to + offset);
  }

  DEVICE void write() const {
    __syncthreads();
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (destinations[i]) *destinations[i] = units[i];
    }
  }
};

DEVICE Move find_accepted(const Problem& problem, const Tokens& tokens, int rank) {
  if (rank >= problem.max_accepted) return {};
  const int draft = problem.accepted.at(tokens.sequence, rank);
  const int64_t prefix = problem.prefix_lens[tokens.sequence];
  if (draft < 0 || draft == rank || prefix < 0) return {};
  return tokens.move(prefix + draft, prefix + rank);
}

// Each round takes a band of columns of all the tokens. Bands share no bytes.
template <class Unit>
DEVICE void move_accepted(const Problem& problem, const Tokens& tokens) {
  Move moves[kUnitsPerThread];
  int columns[kUnitsPerThread];
  UNROLL
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x;
    moves[i] = find_accepted(problem, tokens, problem.band.quotient(item));
    columns[i] = problem.band.remainder(item);
  }

  const PlaneShape& shape = tokens.shape;
  for (int first_column = 0; first_column < shape.units_per_token; first_column += problem.band.value) {
    Round<Unit> round;
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int column = first_column + columns[i];
      if (column >= shape.units_per_token) continue;
      round.read(i, moves[i],
                 shape.units_per_head.quotient(column) * shape.head_stride +
                     shape.units_per_head.remainder(column) * int{sizeof(Unit)});
    }
    round.write();
  }
}

// Each round takes the next units in the order of their destinations. Tokens only move towards the front,
// so a round overwrites nothing that a later one reads.
template <class Unit>
DEVICE void compact(const int32_t* chosen, int count, const Tokens& tokens) {
  const Divisor& width = tokens.shape.units_per_head;
  for (int first_rank = 0, first_column = 0; first_rank < count;) {
    Round<Unit> round;
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int item = first_column + i * kThreads + threadIdx.x;
      const int rank = first_rank + width.quotient(item);
      const int token = rank < count ? chosen[rank] : -1;
      if (token > rank) round.read(i, tokens.move(token, rank), width.remainder(item) * int{sizeof(Unit)});
    }
    round.write();
    first_rank += width.quotient(first_column + kUnitsPerRound);
    first_column = width.remainder(first_column + kUnitsPerRound);
  }
}

template <class Unit>
DEVICE void move_units(const Problem& problem, const Tokens& tokens, int head) {
  if (!problem.chosen.data) return move_accepted<Unit>(problem, tokens);
  const char* list = problem.chosen.at(tokens.sequence, 0, head);
  compact<Unit>(reinterpret_cast<const int32_t*>(list), problem.max_chosen, tokens);
}

DEVICE void run(const Problem& problem) {
  const int head = problem.blocks_per_plane.remainder(blockIdx.x);
  const int pair = problem.blocks_per_plane.quotient(blockIdx.x);
  const int sequence = problem.plane_count.quotient(pair), plane = problem.plane_count.remainder(pair);
  int kind = 0;
  while (plane >= problem.shapes[kind].end_plane) ++kind;
  const PlaneShape& shape = problem.shapes[kind];
  const Tokens tokens{problem.page_map, shape, problem.planes[plane] + head * shape.head_stride, sequence};

  switch (shape.unit_bytes) {
    case sizeof(Chunk):
      return move_units<Chunk>(problem, tokens, head);
    case sizeof(uint32_t):
      return move_units<uint32_t>(problem, tokens, head);
    default:
      return move_units<uint8_t>(problem, tokens, head);
  }
}

}  // namespace attngen::move_kv
