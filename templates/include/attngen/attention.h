#ifndef ATTNGEN_ATTENTION_H_
#define ATTNGEN_ATTENTION_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Attention ---- */

/* What q, k and v are views of. It only picks among kernels specialised by layout. */
typedef enum attngen_layout {
  ATTNGEN_LAYOUT_AUTO = 0, /* paged if there is a page table, else separate */
  ATTNGEN_LAYOUT_PACKED_QKV = 1,
  ATTNGEN_LAYOUT_CONTIGUOUS_Q_KV = 2
} attngen_layout;

/* One of the spec's own variants, and its arguments. Each list is in host memory, in the spec's order. */
typedef struct attngen_variant {
  size_t size;
  const char* name; /* "alibi", or "alibi@DIGEST" to insist on the definition with that manifest digest */
  const attngen_tensor* arrays;
  const int32_t* ints;
  const float* floats;
  int32_t array_count, int_count, float_count;
} attngen_variant;

/* `...` below is q's leading shape: [batch, tokens], or [tokens] with cu_seqlens_q. Indices are int32. */
typedef struct attngen_attention_params {
  size_t size;
  attngen_tensor q;     /* [..., heads, dim]: FP16, BF16, FP8 or INT8 */
  attngen_tensor k;     /* [batch, tokens, kv_heads, dim], [tokens, kv_heads, dim] with cu_seqlens_k, or
                           [pages, page_size, kv_heads, dim] with page_table */
  attngen_tensor v;     /* as k, with dim_v; FP8 if q is INT8 */
  attngen_tensor out;   /* [..., heads, dim_v]: q's dtype (FP16 or BF16 if q has 8 bits), FP8 or FP4 */
  attngen_tensor lse;   /* float32 [..., heads] */
  attngen_tensor stats; /* float32 [..., heads, 2]: the row maximum and the sum; excludes lse */

  attngen_tensor cu_seqlens_q; /* [batch + 1] */
  attngen_tensor cu_seqlens_k; /* [batch + 1] */
  attngen_tensor q_lens;       /* [batch]: how many leading queries are real; the others see no key */
  attngen_tensor kv_starts;    /* [batch]: each sequence's first key */
  attngen_tensor kv_lens;      /* [batch]: its number of keys, new tokens included */
  attngen_tensor page_table;   /* [batch, pages] */
  int32_t max_seqlen_q;        /* a hint of the longest ragged query */
  int32_t layout;              /* attngen_layout */

  float scale; /* zero: 1 / sqrt(dim) */
  float softcap;
  int32_t causal;
  int32_t has_window_left, window_left;   /* keeps keys from p - window_left */
  int32_t has_window_right, window_right; /* keeps keys up to p + window_right */
  attngen_tensor alibi_slopes;            /* float32 [heads] or [batch, heads] */
  attngen_tensor sinks;                   /* float32 [heads] */
  int32_t batch_invariant;

  /* This group needs a page table, though an 8-bit q will do for scales. real = stored * scale. */
  attngen_tensor k_scale, v_scale;               /* float32: one value, [kv_heads] or [batch, kv_heads] */
  attngen_tensor k_block_scales, v_block_scales; /* FP4 caches: FP8 [pages, page_size, kv_heads, dim / 16] */
  attngen_tensor out_scale;                      /* FP8 and FP4 output: one float32 */
  attngen_tensor out_block_scales;               /* FP4 output: FP8 [..., heads, dim_v / 16] */
  attngen_tensor tree_mask;                      /* int32 [..., words]: bit j lets a draft see draft j */
  attngen_tensor cache_indirection;              /* [requests, beams, slots], batch = requests * beams */
  int32_t kept_tokens;                           /* first tokens that stay visible outside the window */
  int32_t ring_size;                             /* slots of a bounded cache, the kept ones included */

  /* Masks and biases, by sequence, query head, and a sequence's query i and key j. An axis shown with |1 may
   * be broadcast. They must cover every sequence. */
  int32_t chunk_size; /* keeps the keys of p's own chunk */
  attngen_tensor
      key_ranges; /* [..., 2]: keys in [begin, end) are visible despite causal, window and chunks */
  attngen_tensor
      mask_blocks; /* uint8 [batch|1, heads|1, query blocks, key blocks]: 0 hides, 1 shows, 2: bits */
  int32_t mask_block_tokens, mask_block_keys;
  attngen_tensor mask_bits;     /* int32 [batch|1, heads|1, tokens|1, words]: bit j % 32 of word j / 32 */
  attngen_tensor bias;          /* q's dtype or float32 [batch|1, heads|1, tokens|1, keys|1] */
  attngen_tensor distance_bias; /* float32 [heads, 2 * R + 1]: adds column R + clamp(j - p, -R, R) */

  /* With a page table: the distinct blocks of keys to attend. Negative entries are skipped. */
  attngen_tensor key_blocks;       /* [batch, kv_heads|1, n] */
  attngen_tensor query_key_blocks; /* in its place: [..., kv_heads|1, n] */
  int32_t key_block_size;          /* a multiple of 16 */

  const attngen_variant* variant;

  /* This group needs an 8-bit q. All scales are float32, and multiply. */
  attngen_tensor q_scale; /* one value, [heads] or [kv_heads], or either of those for each sequence */
  /* Without a page table: [batch, heads, blocks], or [heads, blocks] if ragged; for k, by KV head. */
  attngen_tensor q_token_scales, k_token_scales;
  attngen_tensor v_channel_scales;      /* likewise unpaged: [kv_heads, dim_v] or [batch, kv_heads, dim_v] */
  int32_t q_token_block, k_token_block; /* the tokens in a block, counted along the tensor's token axis */
  int32_t fast_fp8;                     /* allows sums in the tensor cores' short accumulator */

  /* A tile of keys is skipped if no weight in it reaches factor / keys of its row's largest so far. */
  float skip_prefill_factor, skip_decode_factor;
  attngen_tensor skip_counts; /* int64 [2]: the tiles met and the tiles skipped are added to it */

  int32_t
      mask_keys; /* if not 0, the keys that the mask was made for, where its last word has bits to spare */
  /* Not 0: rows outside cu_seqlens_q get the result of a row with no key. Else they are left as they are. */
  int32_t clears_unused_out, clears_unused_softmax;
} attngen_attention_params;

ATTNGEN_API attngen_status attngen_attention(const attngen_attention_params* params,
                                             const attngen_call* call);

/* Checks the arguments and chooses kernels, but reads no tensor and launches nothing. */
ATTNGEN_API attngen_status attngen_attention_plan(const attngen_attention_params* params,
                                                  const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif
