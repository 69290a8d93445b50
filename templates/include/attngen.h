/* The C interface of an attngen library.
 *
 * A struct that starts with `size` only ever grows at its end: zero it, set `size` to its sizeof, and fill in
 * what you need. Zero means off. Calls neither allocate device memory nor synchronise.
 *
 * This header has attention and its cache. The other families each have one in attngen/. */
#ifndef ATTNGEN_H_
#define ATTNGEN_H_

#include <stddef.h>
#include <stdint.h>

#define ATTNGEN_API __attribute__((visibility("default")))
#define ATTNGEN_MAX_DIMS 6
#define ATTNGEN_MAX_LAUNCHES 8

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attngen_status {
  ATTNGEN_OK = 0,
  ATTNGEN_BAD_ARGUMENT = 1, /* nothing was launched */
  ATTNGEN_NO_KERNEL = 2,    /* nothing was launched; the message shows the spec entry to add */
  ATTNGEN_CUDA_ERROR = 3,
  ATTNGEN_INTERNAL_ERROR = 4,
  ATTNGEN_BAD_VALUE = 5 /* nothing was launched; an earlier call met a bad value on the device */
} attngen_status;

typedef enum attngen_dtype {
  ATTNGEN_ABSENT = 0,
  ATTNGEN_FP16 = 1,
  ATTNGEN_BF16 = 2,
  ATTNGEN_FP32 = 3,
  ATTNGEN_INT32 = 4,
  ATTNGEN_INT64 = 5,
  ATTNGEN_INT8 = 6,
  ATTNGEN_FP8_E4M3 = 7,
  ATTNGEN_FP4_E2M1_X2 = 8, /* an element is one byte: two channels, the even one in the low nibble */
  ATTNGEN_UINT8 = 9
} attngen_dtype;

typedef enum attngen_backend {
  ATTNGEN_BACKEND_AUTO = 0,
  ATTNGEN_BACKEND_PORTABLE = 1,
  ATTNGEN_BACKEND_HOPPER = 2,
  ATTNGEN_BACKEND_BLACKWELL = 3
} attngen_backend;

/* A view of device memory. Strides count elements. An all-zero view is an absent argument. */
typedef struct attngen_tensor {
  void* data;
  int32_t dtype; /* attngen_dtype */
  int32_t ndim;
  int64_t shape[ATTNGEN_MAX_DIMS];
  int64_t strides[ATTNGEN_MAX_DIMS];
} attngen_tensor;

/* Where and how an operation runs. */
typedef struct attngen_call {
  size_t size;
  void* stream;    /* a cudaStream_t of `device`; the call runs in its context */
  int32_t device;  /* CUDA device ordinal */
  int32_t backend; /* attngen_backend */
  void* workspace; /* 16-byte-aligned device memory with any contents, in use until the call has run */
  size_t workspace_bytes;
  int32_t sm; /* plans only: answer for a card of this SM, such as 90, without touching a GPU */
  /* Attention can run with less workspace than its plan states, more slowly. Not 0: refuse that instead. */
  size_t needs_planned_workspace;
  /* For several calls that must run all or not at all. */
  int32_t defers_bad_values; /* not 0: leaves earlier calls' bad values to a later call */
  int32_t checks_only;       /* not 0: fails as the call would, but launches nothing */
} attngen_call;

/* What an operation would do. */
typedef struct attngen_plan {
  size_t size;
  size_t workspace_bytes;
  int32_t kernel_count;
  const char* kernels[ATTNGEN_MAX_LAUNCHES]; /* names as in the manifest, owned by the library */
  const char* note; /* null, or why a preferred kernel is not used; valid until this thread's next plan */
} attngen_plan;

/* Why this thread's last call failed. */
ATTNGEN_API const char* attngen_last_error(void);

/* ---- Bad values on the device ---- */

/* A length, page, index or scale that a kernel could not use. Its request's results are NaN, or -1. */
typedef struct attngen_bad_value {
  const char *operation, *argument;
  const char* message;
  int32_t request; /* -1 for a value that all requests share */
  int32_t is_real; /* the value is in `real`, not in `integer` */
  int64_t integer;
  double real;
} attngen_bad_value;

/* Takes what kernels have reported so far, without waiting for any, as every call does before it launches.
 * If there is something and no handler, it returns ATTNGEN_BAD_VALUE. */
ATTNGEN_API attngen_status attngen_check(void);

/* What this thread's last ATTNGEN_BAD_VALUE stood for, by request. Valid until its next one. */
ATTNGEN_API const attngen_bad_value* attngen_last_bad_values(size_t* count);

/* From now on, calls on any thread pass each bad value to `handler` and go on. Null undoes that. */
typedef void (*attngen_bad_value_handler)(const attngen_bad_value* value, void* data);
ATTNGEN_API void attngen_on_bad_value(attngen_bad_value_handler handler, void* data);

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

/* ---- Writing the cache ---- */

/* `...` below is k's leading shape: [batch, tokens], or [tokens] with cu_seqlens_q or slot_mapping. Fields
 * that attention also has mean the same here. A token with a bad length, page, slot, position or scale is
 * reported and not written, and its rotated queries are NaN. What is written must overlap no other tensor. */
typedef struct attngen_append_kv_params {
  size_t size;
  attngen_tensor k, v;             /* [..., kv_heads, dim] and [..., kv_heads, dim_v] */
  attngen_tensor k_cache, v_cache; /* [pages, page_size, kv_heads, dim]: k's dtype, FP8, INT8 or FP4 */

  attngen_tensor page_table, kv_lens; /* kv_lens counts the new tokens */
  attngen_tensor slot_mapping; /* in their place, int32 or int64 [...]: page * page_size + offset, or -1 */
  attngen_tensor cu_seqlens_q, q_lens, kv_starts;
  int32_t kept_tokens, ring_size;
  attngen_tensor k_scale, v_scale, k_block_scales, v_block_scales; /* INT8 needs both scales */

  /* The rest needs rope_cos and rope_sin, which rotate k, and q if it is given. */
  attngen_tensor q, q_out;           /* [..., heads, dim]; without q_out, q is rotated in place */
  attngen_tensor rope_cos, rope_sin; /* float32 or k's dtype: [positions, rotary_dim / 2] */
  int32_t rope_interleaved;          /* pairs neighbouring channels (GPT-J), not halves (NeoX) */
  attngen_tensor positions;          /* int32 or int64 [...], or [3, ...] with sections; else by kv_lens */
  int32_t mrope_sections[3];         /* how many frequencies take each row of positions */
  int32_t mrope_interleaved;         /* the rows take turns, rather than a run each */
} attngen_append_kv_params;

ATTNGEN_API attngen_status attngen_append_kv(const attngen_append_kv_params* params,
                                             const attngen_call* call);
ATTNGEN_API attngen_status attngen_append_kv_plan(const attngen_append_kv_params* params,
                                                  const attngen_call* call, attngen_plan* plan);

/* RoPE alone, as append_kv applies it to q. It needs positions. */
typedef struct attngen_rotate_params {
  size_t size;
  attngen_tensor x, out; /* [batch, tokens, heads, dim] or [tokens, heads, dim]; without out, in place */
  attngen_tensor rope_cos, rope_sin;
  int32_t rope_interleaved;
  attngen_tensor positions;
  int32_t mrope_sections[3];
  int32_t mrope_interleaved;
} attngen_rotate_params;

ATTNGEN_API attngen_status attngen_rotate(const attngen_rotate_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_rotate_plan(const attngen_rotate_params* params, const attngen_call* call,
                                               attngen_plan* plan);

/* In every cache, token prefix_lens[b] + accepted[b, i] of sequence b becomes its token prefix_lens[b] + i.
 * A sequence with a bad value is reported, and none of its tokens moves. */
typedef struct attngen_move_kv_params {
  size_t size;
  const attngen_tensor* caches; /* in host memory; each [..., pages, page_size, heads, dim] */
  int32_t count;
  attngen_tensor page_table;  /* [batch, pages] */
  attngen_tensor prefix_lens; /* [batch] */
  attngen_tensor accepted;    /* [batch, at most 1024]; -1 moves nothing */
  attngen_tensor kv_starts;
  int32_t kept_tokens, ring_size;
} attngen_move_kv_params;

ATTNGEN_API attngen_status attngen_move_kv(const attngen_move_kv_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_move_kv_plan(const attngen_move_kv_params* params,
                                                const attngen_call* call, attngen_plan* plan);

/* In every cache, token chosen[b, h, i] of sequence b and head h becomes its token i. A list with a bad
 * value is reported, and moves nothing. */
typedef struct attngen_compact_kv_params {
  size_t size;
  const attngen_tensor* caches; /* in host memory; each [..., pages, page_size, heads, dim] */
  int32_t count;
  attngen_tensor page_table; /* [batch, pages] */
  attngen_tensor chosen;     /* [batch, heads or 1, tokens]; ascending, then padded with -1 */
  attngen_tensor kv_starts;
} attngen_compact_kv_params;

ATTNGEN_API attngen_status attngen_compact_kv(const attngen_compact_kv_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_compact_kv_plan(const attngen_compact_kv_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

/* ---- Merging partial results ---- */

/* `...` is [batch, tokens] or [tokens]. out and softmax_out may be those of one part, and must otherwise
 * overlap none. A NaN in a part's LSE or stats makes the row NaN. */
typedef struct attngen_merge_params {
  size_t size;
  const attngen_tensor* outs;      /* in host memory; each fp16, bf16 or float32 [..., heads, dim] */
  const attngen_tensor* softmaxes; /* each one's float32 LSE [..., heads] or stats [..., heads, 2] */
  int32_t count;                   /* of each list: 1 to 16 */
  int32_t stacked;                 /* each tensor holds any number of parts, along a further first axis */
  attngen_tensor out, softmax_out;
} attngen_merge_params;

ATTNGEN_API attngen_status attngen_merge(const attngen_merge_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_merge_plan(const attngen_merge_params* params, const attngen_call* call,
                                              attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_H_ */
