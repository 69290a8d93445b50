// Moves each sequence's accepted draft tokens to the slots that follow its prefix, or each head's chosen
// tokens to the front. A list with a bad value moves nothing.
#pragma once

#include "cache/move_kv/moves.h"
#include "device/chunk.h"

namespace attngen::move_kv {

// Where one token's bytes are and where they go. Both are null if it stays.
struct Addresses {
  const char* from = nullptr;
  char* to = nullptr;
};

// One sequence's tokens in one plane, or in one head of it.
struct Tokens {
  const PageMap& page_map;
  const PlaneShape& shape;
  char* data;
  int sequence;
  bool reports;  // every plane meets the same bad values

  DEVICE Addresses addresses(const Move& move) const {
    if (!move.from.exists() || !move.to.exists()) return {};
    const Rows rows{data, shape.page_stride, shape.token_stride, 0};
    return {rows.at(move.from.page, move.from.offset, 0), rows.at(move.to.page, move.to.offset, 0)};
  }
};

// A thread's units on their way. The whole block reads before it writes, as one token's source may be
// another's destination.
template <class Unit>
struct Round {
  Unit units[kUnitsPerThread] = {};
  Unit* destinations[kUnitsPerThread] = {};

  DEVICE void read(int i, const Addresses& token, int64_t offset) {
    if (!token.from) return;
    units[i] = *reinterpret_cast<const Unit*>(token.from + offset);
    destinations[i] = reinterpret_cast<Unit*>(token.to + offset);
  }

  DEVICE void write() const {
    __syncthreads();
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      if (destinations[i]) *destinations[i] = units[i];
    }
  }
};

DEVICE void report_all_accepted(const Problem& problem, int sequence) {
  NO_UNROLL
  for (int entry = threadIdx.x; entry < problem.max_accepted; entry += kThreads) {
    if (accepted_move(problem, sequence, entry).is_bad) report_accepted(problem, sequence, entry);
  }
}

// cache[prefix + entry] = cache[prefix + accepted[entry]]
// Each round takes a band of columns of all the tokens. Bands share no bytes.
template <class Unit>
DEVICE void move_accepted(const Problem& problem, const Tokens& tokens) {
  Addresses addresses[kUnitsPerThread];
  int columns[kUnitsPerThread];
  bool is_bad = false;
  UNROLL
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const int item = i * kThreads + threadIdx.x, entry = problem.band.quotient(item);
    Move move;
    if (entry < problem.max_accepted) move = accepted_move(problem, tokens.sequence, entry);
    is_bad |= move.is_bad;
    addresses[i] = tokens.addresses(move);
    columns[i] = problem.band.remainder(item);
  }
  if (__syncthreads_or(is_bad)) {
    if (tokens.reports) report_all_accepted(problem, tokens.sequence);
    return;
  }

  const PlaneShape& shape = tokens.shape;
  for (int first_column = 0; first_column < shape.units_per_token; first_column += problem.band.value) {
    Round<Unit> round;
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int column = first_column + columns[i];
      if (column >= shape.units_per_token) continue;
      round.read(i, addresses[i],
                 shape.units_per_head.quotient(column) * shape.head_stride +
                     shape.units_per_head.remainder(column) * int{sizeof(Unit)});
    }
    round.write();
  }
}

// The whole block calls this, and gets one answer.
DEVICE bool is_good_list(const Problem& problem, const Tokens& tokens, const int32_t* chosen) {
  bool is_bad = false;
  NO_UNROLL
  for (int entry = threadIdx.x; entry < problem.max_chosen; entry += kThreads) {
    if (!chosen_move(problem.page_map, tokens.sequence, chosen, entry).is_bad) continue;
    if (tokens.reports) report_chosen(problem, tokens.sequence, chosen, entry);
    is_bad = true;
    break;
  }
  return !__syncthreads_or(is_bad);
}

// cache[entry] = cache[chosen[entry]]
// Each round takes the next units in the order of their destinations. Tokens only move towards the front,
// so a round overwrites nothing that a later one reads.
template <class Unit>
DEVICE void compact(const int32_t* chosen, int count, const Tokens& tokens) {
  const Divisor& width = tokens.shape.units_per_head;
  for (int first_entry = 0, first_column = 0; first_entry < count;) {
    Round<Unit> round;
    UNROLL
    for (int i = 0; i < kUnitsPerThread; ++i) {
      const int item = first_column + i * kThreads + threadIdx.x;
      const int entry = first_entry + width.quotient(item);
      const int token = entry < count ? chosen[entry] : -1;
      if (token <= entry) continue;
      round.read(i, tokens.addresses(move_between(tokens.page_map, tokens.sequence, token, entry)),
                 width.remainder(item) * int{sizeof(Unit)});
    }
    round.write();
    first_entry += width.quotient(first_column + kUnitsPerRound);
    first_column = width.remainder(first_column + kUnitsPerRound);
  }
}

template <class Unit>
DEVICE void move_units(const Problem& problem, const Tokens& tokens, const int32_t* chosen) {
  chosen ? compact<Unit>(chosen, problem.max_chosen, tokens) : move_accepted<Unit>(problem, tokens);
}

DEVICE void run(const Problem& problem) {
  const int head = problem.blocks_per_plane.remainder(blockIdx.x);
  const int pair = problem.blocks_per_plane.quotient(blockIdx.x);
  const int sequence = problem.plane_count.quotient(pair), plane = problem.plane_count.remainder(pair);
  int kind = 0;
  while (plane >= problem.shapes[kind].end_plane) ++kind;
  const PlaneShape& shape = problem.shapes[kind];
  const Tokens tokens{problem.page_map, shape, problem.planes[plane] + head * shape.head_stride, sequence,
                      plane == 0};
  const int32_t* chosen = nullptr;
  if (problem.chosen.data) {
    chosen = reinterpret_cast<const int32_t*>(problem.chosen.at(sequence, 0, head));
    if (!is_good_list(problem, tokens, chosen)) return;
  }

  switch (shape.unit_bytes) {
    case sizeof(Chunk):
      return move_units<Chunk>(problem, tokens, chosen);
    case sizeof(uint32_t):
      return move_units<uint32_t>(problem, tokens, chosen);
    default:
      return move_units<uint8_t>(problem, tokens, chosen);
  }
}

}  // namespace attngen::move_kv
