// Which sequence a row of the inputs belongs to, and where its token goes.
#pragma once

#include "append_kv/problem.h"
#include "ptx/warp.cuh"

namespace attngen::append_kv {

struct Token {
  int outer, inner;  // its indices in the inputs
  int sequence;
  bool is_real;      // else it is padding
  int64_t position;  // in its sequence; 0 with a slot mapping
  int length;        // of that sequence
};

// The last sequence that starts at or before `row`, or else the first. Each round narrows the search
// 32-fold, because a short call's time is mostly that of its dependent loads.
DEVICE int find_sequence(const int32_t* cu_seqlens, int batch, int row) {
  const int lane = ptx::lane();
  int first = 0;
  for (int count = batch; count > 1;) {
    const int step = ceil_div(count, kWarpLanes);
    const bool has_started = lane * step < count && cu_seqlens[first + lane * step] <= row;
    const int passed = greater(__popc(__ballot_sync(ptx::kAllLanes, has_started)) - 1, 0) * step;
    first += passed;
    count = lesser(step, count - passed);
  }
  return first;
}

// The whole warp calls this, and gets one answer.
DEVICE Token find_token(const Problem& problem, int outer, int inner) {
  Token token{outer, inner, outer};
  int64_t index = inner, count = problem.tokens.value;
  if (problem.cu_seqlens) {
    token.sequence = find_sequence(problem.cu_seqlens, problem.batch, inner);
    const int64_t first_row = problem.cu_seqlens[token.sequence];
    index -= first_row;
    count = problem.cu_seqlens[token.sequence + 1] - first_row;
  }
  if (problem.q_lens) count = lesser<int64_t>(count, problem.q_lens[token.sequence]);
  token.is_real = 0 <= index && index < count;
  if (problem.kv_lens) {
    token.length = problem.kv_lens[token.sequence];
    token.position = token.length - count + index;
  }
  return token;
}

DEVICE Slot find_slot(const Problem& problem, const Token& token) {
  const PageMap& map = problem.page_map;
  if (problem.slot_mapping.rows.data)
    return map.of_cache_slot(problem.slot_mapping.at(token.outer, token.inner));
  // When one call laps the ring, only the last token of each slot is written, so that none races.
  return map.is_displaced(token.position, token.length) ? Slot{}
                                                        : map.of_token(token.sequence, token.position);
}

}  // namespace attngen::append_kv
