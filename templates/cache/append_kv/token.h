// What becomes of one row of the inputs, once its sequence is known. Bad values in use are reported.
#pragma once

#include "cache/append_kv/problem.h"
#include "device/ragged.h"

namespace attngen::append_kv {

struct Token {
  int outer, inner;  // its indices in the inputs
  int sequence;
  bool is_real;      // else it is padding
  bool is_skipped;   // it is rotated, but was given no place in the cache
  bool is_bad;       // its results are NaN, and it has no slot
  int64_t position;  // in its sequence; with a slot mapping, its entry there
  int length;        // of that sequence

  HOST_DEVICE int request(const Problem& problem) const {
    return problem.tokens_are_requests ? inner : sequence;
  }
};

// These two only load, so that all of a token's loads are in flight together.
struct Sequence {
  int index, q_len, kv_len, start;
  RaggedRows rows;

  HOST_DEVICE static Sequence of(const Problem& problem, int index) {
    const int total = problem.tokens.value;
    Sequence sequence{index, 0, 0, 0, {0, total, false, 0}};
    if (problem.q_lens) sequence.q_len = problem.q_lens[index];
    if (problem.kv_lens) sequence.kv_len = problem.kv_lens[index];
    sequence.start = problem.page_map.start_of(index);
    if (problem.cu_seqlens) sequence.rows = RaggedRows::of(problem.cu_seqlens, index, problem.batch, total);
    return sequence;
  }
};

struct TokenValues {
  int64_t slot, position;

  HOST_DEVICE static TokenValues of(const Problem& problem, int outer, int inner) {
    const TokenIndices &slots = problem.slot_mapping, &positions = problem.rope.positions;
    return {slots.rows.data ? slots.at(outer, inner) : 0,
            positions.rows.data ? positions.at(outer, inner) : 0};
  }
};

HOST_DEVICE bool has_good_lengths(const Problem& problem, const Sequence& sequence) {
  const int index = sequence.index, kv_len = sequence.kv_len;
  if (problem.kv_lens && kv_len <= 0) return true;
  if (sequence.q_len > sequence.rows.count) {
    problem.alarm.raise(Demand::q_lens, index, sequence.q_len);
    return false;
  }
  if (!problem.page_map.has_room(index, sequence.start, kv_len, problem.alarm, Demand::kv_lens, kv_len))
    return false;
  const Rope& rope = problem.rope;
  if (!rope.frequencies || rope.positions.rows.data || kv_len <= rope.length) return true;
  problem.alarm.raise(Demand::kv_lens_in_rope, index, kv_len);
  return false;
}

HOST_DEVICE bool has_good_positions(const Problem& problem, const Token& token, int64_t position) {
  const Rope& rope = problem.rope;
  if (!rope.positions.rows.data) return true;
  if (rope.has_sections) {
    const int64_t height = rope.positions.at(token.outer, token.inner, 1),
                  width = rope.positions.at(token.outer, token.inner, 2);
    if (rope.has_position(position)) position = rope.has_position(height) ? width : height;
  }
  if (rope.has_position(position)) return true;
  problem.alarm.raise(Demand::positions, token.request(problem), position);
  return false;
}

// Bad offsets are the caller's to report.
HOST_DEVICE Token token_of(const Problem& problem, const Sequence& sequence, const TokenValues& values,
                           int outer, int inner) {
  const int index = inner - sequence.rows.first;
  const int count = problem.q_lens ? clamp(sequence.q_len, 0, sequence.rows.count) : sequence.rows.count;
  Token token{outer, inner, sequence.index, 0 <= index && index < count};
  if (!token.is_real) return token;
  token.length = sequence.kv_len;
  token.position = problem.kv_lens ? int64_t{token.length} - count + index : values.slot;
  token.is_skipped = problem.kv_lens ? token.position < 0 : values.slot == kSkippedSlot;
  token.is_bad = sequence.rows.is_bad || !has_good_lengths(problem, sequence) ||
                 (!token.is_skipped && !has_good_positions(problem, token, values.position));
  return token;
}

// If the answer is bad, so is the token.
HOST_DEVICE Slot find_slot(const Problem& problem, const Token& token) {
  const PageMap& map = problem.page_map;
  if (token.is_bad || token.is_skipped) return {};
  if (problem.slot_mapping.rows.data)
    return map.of_cache_slot(token.position, token.request(problem), problem.alarm);
  // When one call laps the ring, only the last token of each slot is written, so that none races.
  if (!problem.kv_lens || map.is_displaced(token.position, token.length)) return {};
  return map.of_token(token.sequence, token.position, problem.alarm);
}

}  // namespace attngen::append_kv
