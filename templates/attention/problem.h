// One checked attention call, as every attention kernel receives it.
#pragma once

#include "attention/variant/arguments.h"
#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/minifloat.h"
#include "device/options.h"
#include "device/ring.h"
#include "device/views.h"

namespace attngen::attention {

// No sequence is this long, so it stands for an open side of a window, and sums of two do not overflow.
constexpr int kUnbounded = 1 << 29;

enum class OutputFormat { same, fp8, nvfp4 };

// The entries of a block mask.
enum class Block : uint8_t { hidden, visible, by_bits };

struct CustomMask {
  Matrices blocks;  // of Block, by block of query tokens and block of keys; present in every custom mask
  Divisor block_tokens, block_keys;
  Matrices bits;  // of words, by query token; bit j % 32 of word j / 32 shows key j
};

// Column `reach + d` of a head's row is for a key d after the query; further keys take the nearest column.
struct DistanceBias {
  const float* data;
  int64_t head_stride;  // in elements
  int reach;
};

// Lists of the blocks of keys to attend. Negative entries are skipped.
struct KeyBlocks {
  Rows lists;  // by KV head; indexed as q is if `per_query`, else by sequence alone
  int length;
  Divisor steps;  // of 16 keys that a block takes in the decode kernel
  bool per_query;
  uint8_t step_blocks;  // more than 1 where small blocks share such a step
  Divisor size;
};

// What a prefill kernel follows in their place, in the workspace. See parts/sorted_lists.h.
struct SortedLists {
  int32_t *rows, *reaches;
  int heads;  // 1 if all KV heads share a list
  int row_stride;

  HOST_DEVICE int head_of(int kv_head) const { return lesser(kv_head, heads - 1); }
  // In rising order. Before them stands the number of their keys, or -1 if a bad value is in use.
  HOST_DEVICE int32_t* blocks(int sequence, int kv_head) const {
    return rows + int64_t{sequence * heads + head_of(kv_head)} * row_stride + 1;
  }
};

// A scale for each head and block of tokens. Blocks run along the tensor's token axis, across ragged
// sequences.
struct TokenScales {
  const float* data;
  int64_t outer_stride, head_stride;  // in elements; the outer stride is 0 if ragged
  Divisor block;

  HOST_DEVICE float at(int outer, int head, int token) const {
    return data[outer * outer_stride + head * head_stride + block.quotient(token)];
  }
};

// A tile of keys is skipped if no weight in it reaches factor / keys of its row's largest so far.
struct Skipping {
  float prefill_factor, decode_factor;  // 0: never
  unsigned long long* counts;           // the tiles met and the tiles skipped are added here, unless null
};

// The longest that a request may be, and what sets that.
struct Limit {
  int most = kUnbounded;
  Demand demand = Demand::met;

  void lower_to(int64_t limit, Demand reason) {
    if (limit < most) *this = {int(limit), reason};
  }
};

// Of a ragged call: the rows that belong to no request.
struct UnusedRows {
  bool is_swept;  // by this launch
  bool clears_softmax;
  Divisor out_words;  // the 8-byte words to clear in a row of `out`; may be 0
};

struct Problem {
  Dtype dtype;
  Dtype wide_dtype;  // of an output that is not quantised: `dtype`, unless that has 8 bits
  KvDtype kv_dtype;
  OutputFormat output_format;
  Layout layout;
  HeadDim head_dim;  // in channels, also for FP4
  int batch, heads, kv_heads;

  Rows q, k, v, out;
  Rows lse, stats;
  int q_tokens;      // the size of q's token axis: of one sequence, or of all if ragged
  int max_seqlen_q;  // a hint, which requests may exceed; q_tokens if the caller gave none
  int kv_outer;      // the size of k's first axis (batch or pages); 1 if ragged
  int kv_tokens;     // the size of k's token axis: the page size, if paged

  const int32_t *cu_seqlens_q, *cu_seqlens_k, *q_lens, *kv_starts, *kv_lens;
  IndexTable page_table;
  Divisor page_size;  // set only if paged
  int kv_capacity;    // slots one sequence can address: kv_tokens, or the page table's width in tokens
  int kv_room;        // the most keys it can have: more than that in a ring, and none in an empty cache
  Limit query_limit, key_limit;
  uint32_t page_limit;  // the first page outside the cache; never 0, and past any sequence if unpaged

  float scale, softcap;
  int window_left, window_right;  // in [0, kUnbounded]; causal is a window_right of 0
  PerHead alibi_slopes, sinks;
  bool batch_invariant;
  float dropout;  // see parts/dropout.h

  PerHead k_scale, v_scale;  // by KV head
  Rows k_block_scales, v_block_scales, out_block_scales;
  const float* out_scale;
  Rows tree_mask;  // the head stride is 0
  int tree_words;
  IndexTable cache_indirection;  // a row for each sequence
  int beams, beam_slots;
  Ring ring;  // `kept` is set with or without a cycle

  Divisor chunk;    // a value of 0: no chunks
  Rows key_ranges;  // the head stride is 0
  CustomMask mask;
  Matrices bias;  // by query token and key; a single column stands for all
  bool bias_is_fp32;
  // It has a column for each key, of 16 bits unless the queries have 8, in rows that start at multiples of 16
  // bytes.
  bool bias_is_aligned;
  DistanceBias distance_bias;
  KeyBlocks key_blocks;

  // With 8-bit queries, k_scale and v_scale also hold for unpaged keys.
  PerHead q_scale;
  Divisor heads_per_q_scale;
  TokenScales q_token_scales, k_token_scales;
  const float* v_channel_scales;  // [kv_heads, dim_v], a row every `v_channel_stride`, for each sequence
  int64_t v_channel_stride;
  union {  // dropout is for 16-bit queries
    int64_t v_channel_batch_stride;
    const int64_t* dropout_seed;
  };
  bool fast_fp8;
  Skipping skipping;
  Fp8Widening cache_widening;  // of an FP8 cache under 16-bit queries: e4m3's, or e5m2's

  UnusedRows unused_rows;
  VariantArguments variant;
  Alarm alarm;
  IndexTable shared_prefixes;  // see shared/groups.h

  Rows token_sinks;  // indexed as q is, in place of `sinks`
  Rows query_bias;   // likewise, in place of `bias`; column d is for the key d before the query
  int query_bias_extent;
  SortedLists sorted_lists;

  // The most keys before its own that the window and chunks leave to a query.
  int reach_left() const { return lesser(window_left, chunk.value ? chunk.value : kUnbounded); }
};

}  // namespace attngen::attention
