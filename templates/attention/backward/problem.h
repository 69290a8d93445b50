// One checked backward call, and the work that its kernels hand to one another through the workspace.
#pragma once

#include "attention/parts/sequence.h"
#include "attention/prefill/hopper/key_map.h"

namespace attngen::backward {

using attention::kUnbounded;
using attention::Sequence;

// Floats to be written, in contiguous rows. The stride counts elements.
struct FloatTable {
  float* data;
  int64_t row_stride;
  int rows;
};

struct Problem {
  attention::Problem forward;  // whose `out` and `lse` are read
  Rows grad_out, grad_lse, grad_q, grad_k, grad_v;
  float* grad_sinks;
  Rows grad_token_sinks;
  FloatTable grad_slopes;  // a row for each sequence, or one for all
  FloatTable grad_distance_bias;
  Rows grad_bias;                  // by sequence, query and head; its channels are the keys
  int bias_sequences, bias_heads;  // the sizes of its axes, as are:
  int bias_tokens, bias_keys;
};

// A block holds a tile of keys and streams queries past it, to sum dK (and dV, and perhaps dQ) or dV alone.
// Or it holds queries and streams keys, to sum dQ.
enum class Pass { keys, values, queries };

struct Request {
  Sequence sequence;  // without keys, if nothing depends on them
  int first_key;      // that is in use
  int room_first, room_keys;
};

// A block's unit of work. Rows are counted within the sequence.
struct alignas(16) Item {
  Sequence sequence;
  int kv_head, first_head, heads;  // a step takes one query head
  int first, count;                // the held rows
  int begin, end;                  // the streamed ones
  int clear_begin, clear_end;      // of which these see, or are seen by, the whole tile
  int steps;                       // at least 1
  int ascends;
  int first_slot;  // of the request
  int turn;        // the tile's number within the request
  int shared_end;  // streamed rows before this are also visited by the tile before
  int next_begin;  // and those before this by no later one
  int partial;     // where its sums go, if a group's heads are split
  int has_coarse_rows;
};

// Tickets go by sections: some lanes of a bunch of requests, longest tiles first. A lane is a head, or a
// part of a group of them.
struct Order {
  int lanes, section_lanes, bunch_requests;
  int wave;  // the items that run at once, if every second such wave is to ascend
};

// The tiles of one kind, and their items in the order of their tickets.
struct Tiling {
  int32_t* offsets;  // [batch + 1]: each request's first tile
  Item* items;       // null if there is no such pass
  Order order;
};

struct Summary {
  int32_t tickets[3];  // by Pass
  bool has_unused_rows, has_bad_requests;
  bool has_coarse_rows;  // see renormalize.cuh
};

constexpr int kHelperThreads = 256, kHelperWarps = kHelperThreads / 32;
constexpr int kSumParts = 2;  // of a step's dQ: one for each consumer
constexpr int kNoMoreTurns = -1;

// Of a query, whose weights are 2^((S - maximum) log2(e) - lse). The maximum is 0 unless the row is coarse.
enum class Statistic { lse, delta, maximum };
constexpr int kStatistics = 3;

// Kernels that serve any head size take squares of so many queries and keys.
constexpr int kSquare = 64, kSquareThreads = 2 * kSquare, kRenormalizeSharedBytes = 16384;

// A slot is one step's worth of a request's queries. Arrays go by slot and then by head.
struct Schedule {
  Summary* summary;
  Request* requests;
  int32_t* slots;  // [batch + 1]: each request's first
  int slot_rows, most_slots;
  Tiling keys, queries;
  int splits, most_key_tiles;
  int section_heads;  // the query heads of a section of key tiles

  float* statistics;  // [kStatistics][slot_rows], each in the order of `statistic_place`
  float* sink_terms;  // [kHelperWarps]
  float* query_sums;  // [kSumParts][...]: dQ as the accumulators hold it
  int32_t* turns;     // [kSumParts]: the next tile of keys to add to it; 0 at first, and kNoMoreTurns at last
  float* partials;    // by key tile and lane: [held rows][channels of dK and then dV]
};

// A lane's four columns of each 16 lie side by side.
HOST_DEVICE constexpr int statistic_place(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

struct Params {
  Problem problem;
  Schedule schedule;
};

namespace hopper {

using RowMap = prefill::hopper::KeyMap;

// K and V, or Q and dO.
struct MapPair {
  RowMap qk, v;
};

struct Params : backward::Params {
  MapPair held, streamed;
};

}  // namespace hopper

// The gradients of slopes and biases.
struct BiasParams : Params {
  bool sums_diagonals;  // or else the dense bias
  int shares;           // the blocks that take a head of a request, when diagonals are summed
  float* diagonals;     // by request, head and share: the table's columns, and then the slope

  HOST_DEVICE int distances() const {
    return problem.grad_distance_bias.data ? 2 * problem.forward.distance_bias.reach + 1 : 0;
  }
};

}  // namespace attngen::backward
