// What the kernels around a planned prefill are launched with.
#pragma once

#include "attention/agenda/forecast.h"
#include "attention/prefill/schedule.h"
#include "attention/shared/members.h"

namespace attngen::agenda {

using attention::Problem;
using prefill::Agenda;

constexpr int kMostRequests = 1024;  // the planner has a thread for each
constexpr int kMostStagedPasses = 4;
constexpr int kThreads = 256;    // of the other kernels, and the planner's least
constexpr int kBlocksPerSm = 3;  // of the other kernels; the planner is one block

// A prefill kernel as the planner sees it.
struct Worker {
  Divisor tile_tokens, step_keys;
  int packs_per_kv_head;
  int blocks, most_parts;
  float step_ns;
  bool is_paired;  // a "block" takes two multiprocessors

  HOST_DEVICE Load load_of(Request request, int kv_heads, const Lengths& lengths) const {
    const int strip_tiles = tile_tokens.ceiling(request.rows), tokens = tile_tokens.value;
    const int first = step_keys.ceiling(lengths.keys_seen(request, 0, tokens));
    const int last = step_keys.ceiling(lengths.keys_seen(request, (strip_tiles - 1) * tokens, tokens));
    return {strip_tiles * packs_per_kv_head * kv_heads, greater(first, last), lesser(first, last)};
  }
};

// The decode kernel, if it is to run beside the last pass.
struct Rival {
  int* teams;  // for the planner's answer; null if there is no rival
  Lengths lengths;
  const shared::Member* members;
  int decoded_tokens, group;
  Divisor tile_rows, team, blocks_per_multiprocessor;
  int most_teams, multiprocessors;
  // For all heads of a request:
  float key_ns, tile_ns;  // of one multiprocessor
  float memory_key_ns;
  bool is_relieved;  // prefill takes over its multiprocessors when it ends
};

struct Staging {
  int passes;      // 0: nothing is staged
  int rows;        // that each pass has room for
  float row_ns;    // of one multiprocessor, to copy a key and its value
  float pass_ns;   // likewise: what it is worth to leave the direct pass empty
  bool takes_all;  // so that there is no direct pass
};

struct PlannerParams {
  // Pass 0 reads the cache itself, and runs first. The staged passes follow, and the last one is filled
  // first.
  Agenda* agendas[1 + kMostStagedPasses];
  Worker workers[2];  // the direct one and the staged one
  Staging staging;
  int decoded_tokens;
  bool keeps_parts;

  int* split_count;
  prefill::SplitTile* splits;
  float* results;
  int most_results, result_floats;

  Lengths lengths;
  int kv_heads;
  Rival rival;
  Problem problem;  // only for staging
};

struct StageParams {
  Agenda* agenda;
  Rows k, v;                   // in the workspace
  Divisor k_chunks, v_chunks;  // of 16 bytes, in a row of those
  Problem problem;
};

struct CombineParams {
  const int* split_count;
  const prefill::SplitTile* splits;
  Divisor row_threads, blocks_per_tile;
  shared::Joining joining;  // set if the tiles are those of shared prefixes
  Problem problem;
};

}  // namespace attngen::agenda
