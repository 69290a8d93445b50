// One checked attention call, as every attention kernel receives it.
#pragma once

#include "common/arithmetic.h"
#include "common/options.h"
#include "common/ring.h"
#include "common/views.h"

namespace attngen::attention {

// No sequence is this long, so it stands for an open side of a window, and sums of two do not overflow.
constexpr int kUnbounded = 1 << 29;

enum class OutputFormat { same, fp8, nvfp4 };

struct Problem {
  Dtype dtype;
  KvDtype kv_dtype;
  OutputFormat output_format;
  Layout layout;
  HeadDim head_dim;  // in channels, also for FP4
  int batch, heads, kv_heads;

  Rows q, k, v, out;
  Rows lse, stats;
  int q_tokens;      // the size of q's token axis: of one sequence, or of all if ragged
  int max_seqlen_q;  // never 0 unless q_tokens is: q_tokens when the caller gave no bound
  int kv_outer;      // the size of k's first axis (batch or pages); 1 if ragged
  int kv_tokens;     // the size of k's token axis: the page size, if paged

  const int32_t *cu_seqlens_q, *cu_seqlens_k, *q_lens, *kv_starts, *kv_lens;
  IndexTable page_table;
  Divisor page_size;  // set only if paged
  int kv_capacity;    // slots one sequence can address: kv_tokens, or the page table's width in tokens

  float scale, softcap;
  int window_left, window_right;  // in [0, kUnbounded]; causal is a window_right of 0
  PerHead alibi_slopes, sinks;
  bool batch_invariant;

  PerHead k_scale, v_scale;  // by KV head
  Rows k_block_scales, v_block_scales, out_block_scales;
  const float* out_scale;
  Rows tree_mask;  // the head stride is 0
  int tree_words;
  IndexTable cache_indirection;  // a row for each sequence
  int beams;
  Ring ring;  // `kept` is set with or without a cycle
};

}  // namespace attngen::attention
