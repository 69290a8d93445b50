// A checked call of latent attention, and where its queries and keys are.
#pragma once

#include "device/arithmetic.h"
#include "device/options.h"
#include "device/ragged.h"
#include "device/views.h"
#include "mla/cache/v4_rows.h"
#include "mla/inverse_rope.h"
#include "mla/shared/packs.h"

// Only the kernels for 512 + 0 channels pay for ranges of keys and for the inverse rotation.
#ifndef ATTNGEN_MLA_V4_OPTIONS
#define ATTNGEN_MLA_V4_OPTIONS true
#endif

namespace attngen::mla {

constexpr bool kHasV4Options = ATTNGEN_MLA_V4_OPTIONS;
constexpr int kStepKeys = 64;

// A packed row: FP8 latent channels, a float32 scale for each group of them, and bf16 RoPE channels.
constexpr int kPackedLatent = 512, kPackedGroup = 128, kPackedRope = 64;
constexpr int kPackedRopeOffset = kPackedLatent + kPackedLatent / kPackedGroup * 4;
constexpr int kPackedBytes = kPackedRopeOffset + 2 * kPackedRope;

// The two parts of a row, which may lie in different tensors. V4's packed rows have no RoPE channels.
constexpr int kLatent = 0, kRope = 1, kScales = kRope;

struct Pool {
  Rows parts[2];  // by page and offset
  Divisor page_size;
  int pages;
  bool is_fp4;
  Rows indices, counts;  // of a sparse call, by a query's outer index and token
  Rows ranges;           // in their place: the start and end of each query's keys among its sequence's
  IndexTable range_table;
  int range_sequences, range_capacity;  // that table's rows, and the slots that each spans
  int room;  // for a request's keys: what a row of the page table spans, a list's length, or the longest
             // range

  HOST_DEVICE bool has_ranges() const { return kHasV4Options && ranges.data; }
  HOST_DEVICE bool has_page(int page) const { return uint32_t(page) < uint32_t(pages); }
};

struct Query {
  int outer, token, head;
  int later_tokens;  // of its request; negative for a row of a tile that holds no query

  HOST_DEVICE bool exists() const { return later_tokens >= 0; }
  HOST_DEVICE char* in(const Rows& rows) const { return rows.at(outer, token, head); }
};

// A request's keys count from 0. Those of the second pool start at the step after the first pool's last.
struct KeyCounts {
  int first, extra;
  bool is_bad = false;  // the request asks for more than it has room for, and gets none

  HOST_DEVICE int end() const { return extra ? round_up(first, kStepKeys) + extra : first; }
};

// The keys whose absence makes a request bad. A list may usually have holes anywhere.
struct RequiredKeys {
  int first_end, extra_begin, extra_end;

  // How many of a step's, from this one on.
  HOST_DEVICE int from(int key) const {
    return (kHasV4Options && key >= extra_begin ? extra_end : first_end) - key;
  }
};

struct KeyRange {
  int sequence, start, count;
};

// A request is the queries that share keys: a sequence's in a dense call, and one token's in a sparse call.
// Its rows count through the heads, then the tokens. A `unit` is a request or, from number `requests` on, a
// pack.
struct Problem {
  Rows q[2], out, lse, stats, max_scores;
  Pool pools[2];
  int requests;
  Divisor heads, tokens;  // tokens: along q's second axis, or the most of a ragged sequence
  const int32_t* cu_seqlens_q;
  int ragged_tokens;                // in all; 0 without cu_seqlens_q
  bool clears_out, clears_softmax;  // in the rows that belong to no request

  IndexTable page_table;
  const int32_t *kv_lens, *schedule;
  bool causal, sparse;
  Rows sequences;  // of the queries, for their ranges; if absent, the outer index
  InverseRope inverse_rope;
  IndexTable claims;  // shared_prefixes
  Packs packs;

  float to_log2;  // turns scores, after any softcap, into base-2 logits
  float to_tanh;  // scale / softcap, or 0 without a softcap
  const float* cache_scale;
  PerHead sinks;
  bool softmax_omits_sinks, flips_empty_lse, batch_invariant, holes_are_nan;

  Dtype dtype;
  KvDtype kv_dtype;
  int latent_dim, rope_dim;

  HOST_DEVICE bool has_softcap() const { return to_tanh != 0; }
  HOST_DEVICE int most_rows() const { return sparse ? heads.value : heads.value * tokens.value; }

  HOST_DEVICE bool is_pack(int unit) const { return kKnowsPacks && unit >= requests; }
  HOST_DEVICE bool has_packs() const { return kKnowsPacks && packs.size; }

  // The request whose keys a unit attends.
  HOST_DEVICE int owner(int unit) const { return is_pack(unit) ? member(unit, 0) : unit; }

  HOST_DEVICE bool attends(const RaggedRows& rows) const {
    return !rows.is_bad && rows.count <= tokens.value;
  }

  // The main loops pass over a ragged request that is bad, as over one without queries.
  HOST_DEVICE bool has_row(int unit, int row) const {
    if (!cu_seqlens_q || is_pack(unit)) return true;
    const RaggedRows rows = RaggedRows::of(cu_seqlens_q, unit, requests, ragged_tokens);
    return attends(rows) && heads.quotient(row) < rows.count;
  }

  // Of a request that has rows.
  HOST_DEVICE Query query(int request, int row) const {
    const int token = heads.quotient(row), head = heads.remainder(row);
    if (sparse) return {tokens.quotient(request), tokens.remainder(request), head, -token};
    if (!cu_seqlens_q) return {request, token, head, tokens.value - 1 - token};
    const int first = cu_seqlens_q[request];
    return {0, first + token, head, cu_seqlens_q[request + 1] - first - 1 - token};
  }

  // A pack's rows count through those of a request, then its members.
  HOST_DEVICE Query unit_query(int unit, int row) const {
    if (is_pack(unit)) {
      const int index = packs.member_rows.quotient(row);
      unit = index < packs.size ? member(unit, index) : -1;
      if (unit < 0) return {0, 0, 0, -1};
      row -= index * packs.member_rows.value;
    }
    return query(unit, row);
  }

  // These may be anything.
  HOST_DEVICE KeyCounts asked_counts(int request) const {
    if (!sparse) return {kv_lens[request], 0};
    return {count_in(pools[0], request), count_in(pools[1], request)};
  }

  HOST_DEVICE KeyCounts key_counts(int request) const {
    const KeyCounts asked = asked_counts(request);
    if (asked.first > pools[0].room || asked.extra > pools[1].room) return {0, 0, true};
    if (leaves_its_table(0, request) | leaves_its_table(1, request) | lacks_angles(request, asked))
      return {0, 0, true};
    return {greater(asked.first, 0), greater(asked.extra, 0)};
  }

  // A start below 0 counts as 0.
  HOST_DEVICE KeyRange range_in(const Pool& pool, int request) const {
    const int32_t* bounds = of_request(pool.ranges, request);
    const int start = greater(bounds[0], 0);
    return {sequences.data ? *of_request(sequences, request) : tokens.quotient(request), start,
            greater(bounds[1], start) - start};
  }

  HOST_DEVICE bool leaves_its_table(int index, int request) const {
    const Pool& pool = pools[index];
    if (!pool.has_ranges()) return false;
    const KeyRange range = range_in(pool, request);
    return range.count > 0 && (uint32_t(range.sequence) >= uint32_t(pool.range_sequences) ||
                               range.start + range.count > pool.range_capacity);
  }

  HOST_DEVICE bool rotates_back() const { return kHasV4Options && inverse_rope.frequencies; }
  HOST_DEVICE int64_t position_of(int request) const {
    return inverse_rope.position_of(tokens.quotient(request), tokens.remainder(request));
  }
  HOST_DEVICE bool lacks_angles(int request, KeyCounts asked) const {
    return rotates_back() && !inverse_rope.has(position_of(request)) && (asked.first > 0 || asked.extra > 0);
  }

  // Whether a request finds its keys in this pool through pages, and not through a list of slots.
  HOST_DEVICE bool is_paged(int pool) const { return !sparse || pools[pool].has_ranges(); }

  HOST_DEVICE RequiredKeys required_keys(KeyCounts counts) const {
    return {is_paged(0) || holes_are_nan ? counts.first : 0, round_up(counts.first, kStepKeys),
            (pools[1].has_ranges() || holes_are_nan) && counts.extra ? counts.end() : 0};
  }

  // The pages or slots of a request's keys.
  HOST_DEVICE const int32_t* entries(int index, int request) const {
    const Pool& pool = pools[index];
    if (pool.has_ranges())
      return pool.range_table.data + range_in(pool, request).sequence * pool.range_table.row_stride;
    return sparse ? of_request(pool.indices, request) : page_table.data + request * page_table.row_stride;
  }

  // The place of a request's first key among those that its pages hold.
  HOST_DEVICE int first_key(int pool, int request) const {
    return pools[pool].has_ranges() ? range_in(pools[pool], request).start : 0;
  }

  // The query sees no key from this one on.
  HOST_DEVICE int visible_keys(const Query& query, KeyCounts counts) const {
    return counts.end() - (causal ? greater(query.later_tokens, 0) : 0);
  }

 private:
  HOST_DEVICE int member(int unit, int index) const {
    return packs.members[(unit - requests) * packs.size + index];
  }
  HOST_DEVICE const int32_t* of_request(const Rows& rows, int request) const {
    return reinterpret_cast<const int32_t*>(rows.at(tokens.quotient(request), tokens.remainder(request), 0));
  }
  HOST_DEVICE int count_in(const Pool& pool, int request) const {
    if (pool.has_ranges()) return range_in(pool, request).count;
    return pool.counts.data ? *of_request(pool.counts, request) : pool.room;
  }
};

}  // namespace attngen::mla
