// A checked call of latent attention, and where its queries and keys are.
#pragma once

#include "device/arithmetic.h"
#include "device/options.h"
#include "device/ragged.h"
#include "device/views.h"
#include "mla/cache/v4_rows.h"
#include "mla/shared/packs.h"

namespace attngen::mla {

constexpr int kStepKeys = 64;

// A packed row: FP8 latent channels, a float32 scale for each group of them, and bf16 RoPE channels.
constexpr int kPackedLatent = 512, kPackedGroup = 128, kPackedRope = 64;
constexpr int kPackedRopeOffset = kPackedLatent + kPackedLatent / kPackedGroup * 4;
constexpr int kPackedBytes = kPackedRopeOffset + 2 * kPackedRope;

// The two parts of a row, which may lie in different tensors. V4's packed rows have no RoPE channels.
constexpr int kLatent = 0, kRope = 1, kExponents = kRope;

struct Pool {
  Rows parts[2];  // by page and offset
  Divisor page_size;
  int pages;
  Rows indices, counts;  // of a sparse call, by a query's outer index and token
  int room;              // for a request's keys: what a row of the page table spans, or one of indices lists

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
  IndexTable claims;  // shared_prefixes
  Packs packs;

  float to_log2;  // turns scores, after any softcap, into base-2 logits
  float to_tanh;  // scale / softcap, or 0 without a softcap
  const float* cache_scale;
  PerHead sinks;
  bool softmax_omits_sinks, flips_empty_lse, batch_invariant;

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
    return {greater(asked.first, 0), greater(asked.extra, 0)};
  }

  // So many leading keys are absent only if a page is bad. A list may have holes anywhere.
  HOST_DEVICE int required_keys(KeyCounts counts) const { return sparse ? 0 : counts.first; }

  // The pages (dense) or slots (sparse) of a request's keys.
  HOST_DEVICE const int32_t* entries(int pool, int request) const {
    return sparse ? of_request(pools[pool].indices, request)
                  : page_table.data + request * page_table.row_stride;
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
    return pool.counts.data ? *of_request(pool.counts, request) : pool.room;
  }
};

}  // namespace attngen::mla
