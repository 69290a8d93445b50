// Which sequence a row of the inputs belongs to, and where its token goes. Bad values in use are reported.
#pragma once

#include "cache/append_kv/problem.h"
#include "device/ptx/warp.cuh"
#include "device/ragged_search.cuh"

namespace attngen::append_kv {

struct Token {
  int outer, inner;  // its indices in the inputs
  int sequence;
  bool is_real;      // else it is padding
  bool is_skipped;   // it is rotated, but was given no place in the cache
  bool is_bad;       // its results are NaN, and it has no slot
  int64_t position;  // in its sequence; with a slot mapping, its entry there
  int length;        // of that sequence

  DEVICE int request(const Problem& problem) const { return problem.tokens_are_requests ? inner : sequence; }
};

// Sequence and TokenValues only load and do not check, so that all of a token's loads are in flight together.
struct Sequence {
  int index, q_len, kv_len, start;
  RaggedRows rows;

  DEVICE static Sequence of(const Problem& problem, int index) {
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

  DEVICE static TokenValues of(const Problem& problem, int outer, int inner) {
    const TokenIndices &slots = problem.slot_mapping, &positions = problem.rope.positions;
    return {slots.rows.data ? slots.at(outer, inner) : 0,
            positions.rows.data ? positions.at(outer, inner) : 0};
  }
};

DEVICE bool has_good_lengths(const Problem& problem, const Sequence& sequence, int kv_len) {
  const int index = sequence.index;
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

DEVICE bool has_good_positions(const Problem& problem, const Token& token, int64_t position) {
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
DEVICE Token token_of(const Problem& problem, const Sequence& sequence, const TokenValues& values, int outer,
                      int inner) {
  const int index = inner - sequence.rows.first;
  const int count = problem.q_lens ? clamp(sequence.q_len, 0, sequence.rows.count) : sequence.rows.count;
  Token token{outer, inner, sequence.index, 0 <= index && index < count};
  if (!token.is_real) return token;
  // The sum saturates, or junk could wrap around and pass for padding.
  token.length = problem.kv_lens_out ? lesser(sequence.kv_len, INT32_MAX - count) + count : sequence.kv_len;
  token.position = problem.kv_lens ? int64_t{token.length} - count + index : values.slot;
  token.is_skipped = problem.kv_lens ? token.position < 0 : values.slot == kSkippedSlot;
  token.is_bad = sequence.rows.is_bad || !has_good_lengths(problem, sequence, token.length) ||
                 (!token.is_skipped && !has_good_positions(problem, token, values.position));
  return token;
}

// If the answer is bad, so is the token.
DEVICE Slot find_slot(const Problem& problem, const Token& token) {
  const PageMap& map = problem.page_map;
  if (token.is_bad || token.is_skipped) return {};
  if (problem.slot_mapping.rows.data)
    return map.of_cache_slot(token.position, token.request(problem), problem.alarm);
  // When one call wraps around the ring, only the last token of each slot is written, so that none races.
  if (!problem.kv_lens || map.is_displaced(token.position, token.length)) return {};
  if (!map.table.data) return {token.sequence, int(token.position)};
  return map.of_token(token.sequence, token.position, problem.alarm);
}

// Whether all of a sequence's scales are good. The lanes share the heads.
DEVICE bool has_good_scales(const Problem& problem, int sequence) {
  const PerHead &keys = problem.transfers[kKeys].scale, &values = problem.transfers[kValues].scale;
  if (!keys.data && !values.data) return true;
  bool is_good = true;
  NO_UNROLL
  for (int head = ptx::lane(); head < problem.transfers[kKeys].heads; head += kWarpLanes) {
    const float k_scale = keys.at_or(sequence, head, 1.f), v_scale = values.at_or(sequence, head, 1.f);
    const bool blames_k = !is_positive_and_finite(k_scale);
    if (!blames_k && is_positive_and_finite(v_scale)) continue;
    is_good = false;
    problem.alarm.raise_real(blames_k ? Demand::k_scale : Demand::v_scale,
                             (blames_k ? keys : values).sequence_stride ? sequence : kEveryRequest,
                             blames_k ? k_scale : v_scale);
  }
  return __all_sync(ptx::kAllLanes, is_good);
}

// The whole warp calls this, and gets one answer. It reports all that is bad but the page or slot.
DEVICE Token find_token(const Problem& problem, int outer, int inner) {
  const int32_t* offsets = problem.cu_seqlens;
  const int total = problem.tokens.value;
  const int likely = offsets ? likely_owner(offsets, problem.batch, inner) : outer;
  const TokenValues values = TokenValues::of(problem, outer, inner);
  Sequence sequence = Sequence::of(problem, likely);
  if (offsets) {
    report_bad_offsets(offsets, problem.batch, total, inner, problem.alarm, Demand::cu_seqlens_q);
    if (sequence.rows.is_bad || !holds(sequence.rows, inner))
      sequence = Sequence::of(problem, owner_by_scan(offsets, problem.batch, total, inner));
  }
  Token token = token_of(problem, sequence, values, outer, inner);
  if (token.is_real && !token.is_skipped && !has_good_scales(problem, token.sequence)) token.is_bad = true;
  return token;
}

}  // namespace attngen::append_kv
