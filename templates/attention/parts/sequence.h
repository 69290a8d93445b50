// A request's queries and keys, from lengths and offsets that may hold anything.
#pragma once

#include "attention/problem.h"
#include "device/ragged.h"

namespace attngen::attention {

// Always within the tensors. A bad one has no keys, and no padding among its rows.
struct Sequence {
  int index;
  int q_first, q_rows, q_len;  // rows from q_len on are padding, and get the result of a row with no key
  int kv_first, kv_len;

  // The position of query 0.
  HOST_DEVICE int prefix() const { return kv_len - q_len; }
  HOST_DEVICE bool is_bad() const { return kv_first < 0; }
};

// The first demand that a request fails.
struct Flaw {
  Demand demand = Demand::met;
  int value = 0;

  HOST_DEVICE bool exists() const { return demand != Demand::met; }
  HOST_DEVICE void unless(bool holds, Demand failed, int failing_value) {
    if (!holds && !exists()) demand = failed, value = failing_value;
  }
};

// Whether it fails any, which takes far fewer instructions.
struct AnyFlaw {
  bool is_found = false;

  HOST_DEVICE bool exists() const { return is_found; }
  HOST_DEVICE void unless(bool holds, Demand, int) { is_found |= !holds; }
};

HOST_DEVICE RaggedRows rows_of(const int32_t* offsets, int index, int batch, int total) {
  return offsets ? RaggedRows::at_a_glance(offsets, index, batch, total) : RaggedRows{0, total, false, 0};
}

HOST_DEVICE int query_rows(const Problem& problem, int index) {
  return rows_of(problem.cu_seqlens_q, index, problem.batch, problem.q_tokens).count;
}

// At least 1, and quick to find: for heuristics.
HOST_DEVICE int rough_key_count(const Problem& problem, int index) {
  const uint32_t keys = problem.kv_lens ? problem.kv_lens[index]
                        : problem.cu_seqlens_k
                            ? uint32_t(problem.cu_seqlens_k[index + 1]) - problem.cu_seqlens_k[index]
                            : problem.kv_capacity;
  return greater(int(keys), 1);
}

template <class Verdict = AnyFlaw>
HOST_DEVICE Sequence sequence_at(const Problem& problem, int index, Verdict&& flaw = {}) {
  const int given_queries = problem.q_lens ? problem.q_lens[index] : 0;
  const int given_keys = problem.kv_lens ? problem.kv_lens[index] : 0;
  const int start = problem.kv_starts ? problem.kv_starts[index] : 0;
  const RaggedRows rows = rows_of(problem.cu_seqlens_q, index, problem.batch, problem.q_tokens);
  const RaggedRows room = rows_of(problem.cu_seqlens_k, index, problem.batch, problem.kv_room);

  const int q_len = problem.q_lens && rows.count > 0 ? greater(given_queries, 0) : rows.count;
  const int skipped = clamp(start, 0, room.count);
  const int kv_len = problem.kv_lens ? given_keys : room.count - skipped;
  const bool needs_no_keys =
      (q_len == 0) | (problem.kv_lens ? given_keys <= 0 : (room.count == 0) & !room.is_bad);
  flaw.unless(!rows.is_bad, Demand::cu_seqlens_q, rows.bad_offset);
  flaw.unless(q_len <= rows.count, Demand::q_lens, q_len);
  const auto for_keys = [&](bool holds, Demand demand, int value) {
    flaw.unless(holds | needs_no_keys, demand, value);
  };
  for_keys(!room.is_bad, Demand::cu_seqlens_k, room.bad_offset);
  for_keys(start == skipped, Demand::kv_starts, start);
  for_keys(kv_len <= room.count - skipped, Demand::kv_lens, kv_len);
  for_keys(q_len <= problem.query_limit.most, problem.query_limit.demand, q_len);
  for_keys(kv_len <= problem.key_limit.most, problem.key_limit.demand, kv_len);

  const bool is_bad = flaw.exists();
  return {index,
          rows.first,
          rows.count,
          is_bad ? rows.count : q_len,
          is_bad ? -1 : room.first + skipped,
          is_bad | needs_no_keys ? 0 : kv_len};
}

// The same in a third of the instructions, for schedulers whose time shows in a call's. False, with nothing
// found, unless the request is of the usual kind: good, and without padding in its tensors.
HOST_DEVICE bool find_usual_sequence(const Problem& problem, int index, Sequence& sequence) {
  bool is_usual = !problem.q_lens & !problem.kv_starts;
  const auto find_rows = [&](const int32_t* offsets, uint32_t total, int& first) {
    uint32_t before = 0, begin = 0, end = total;
    if (offsets) before = offsets[index - (index > 0)], begin = offsets[index], end = offsets[index + 1];
    is_usual &= (before <= begin) & (begin <= end) & (end <= total);
    first = begin;
    return int(end - begin);
  };
  sequence.index = index;
  sequence.q_len = sequence.q_rows = find_rows(problem.cu_seqlens_q, problem.q_tokens, sequence.q_first);
  const int room = find_rows(problem.cu_seqlens_k, problem.kv_room, sequence.kv_first);
  sequence.kv_len = problem.kv_lens ? problem.kv_lens[index] : room;
  return is_usual & (uint32_t(sequence.kv_len) <= uint32_t(lesser(room, problem.key_limit.most))) &
         (sequence.q_len <= problem.query_limit.most);
}

}  // namespace attngen::attention
