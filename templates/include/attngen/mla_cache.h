/* Writing and reading the latent cache of multi-head latent attention.
 *
 * A cache is [pages, page_size, 1, latent_dim + rope_dim] in the activations' dtype or FP8. Or it is packed:
 * uint8 [pages, page_size, 1, 656], each row 512 FP8, a float32 scale for each 128 of them, and 64 bf16. */
#ifndef ATTNGEN_MLA_CACHE_H_
#define ATTNGEN_MLA_CACHE_H_

#include "attngen/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `...` is [batch, tokens], or [tokens] with cu_seqlens_q or slot_mapping. Fields that
 * attngen_append_kv_params also has mean the same here. */
typedef struct attngen_mla_append_params {
  size_t size;
  attngen_tensor latent; /* fp16 or bf16 [..., latent_dim] */
  attngen_tensor k_pe;   /* [..., rope_dim]; absent if that is 0 */
  attngen_tensor cache;

  attngen_tensor page_table, kv_lens, slot_mapping, cu_seqlens_q, q_lens;
  attngen_tensor cache_scale; /* FP8 caches: one float32; real = stored * scale */

  /* The rest needs rope_cos and rope_sin, which rotate k_pe, and q_pe if it is given. */
  attngen_tensor q_pe, q_pe_out; /* [..., heads, rope_dim]; without q_pe_out, q_pe is rotated in place */
  attngen_tensor k_pe_out;       /* [..., rope_dim]; may be k_pe */
  attngen_tensor rope_cos, rope_sin;
  int32_t rope_interleaved;
  attngen_tensor positions;
} attngen_mla_append_params;

ATTNGEN_API attngen_status attngen_mla_append(const attngen_mla_append_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_mla_append_plan(const attngen_mla_append_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

/* Lays the sequences end to end, and dequantises their tokens from number `start` on. */
typedef struct attngen_mla_load_params {
  size_t size;
  attngen_tensor cache;
  attngen_tensor page_table; /* int32 [batch, pages] */
  attngen_tensor kv_lens;    /* int32 [batch] */
  attngen_tensor cache_scale;
  int32_t start;
  attngen_tensor out;        /* fp16 or bf16 [count, width]; rows past the last sequence's end become 0 */
  attngen_tensor cu_seqlens; /* written: int32 [batch + 1], the sequences' offsets in out */
} attngen_mla_load_params;

ATTNGEN_API attngen_status attngen_mla_load(const attngen_mla_load_params* params, const attngen_call* call);
ATTNGEN_API attngen_status attngen_mla_load_plan(const attngen_mla_load_params* params,
                                                 const attngen_call* call, attngen_plan* plan);

/* Starts a prefill over cached prefixes: gives each sequence's number of tokens before its new ones, for
 * attngen_mla_load. A sequence is bad if that is negative, exceeds `capacity`, or ends past `covered` with
 * the prefixes laid end to end. It then gets no prefix, and NaN in its first key, which all its queries see.
 */
typedef struct attngen_mla_prefix_params {
  size_t size;
  attngen_tensor kv_lens;      /* int32 [batch], the new tokens included */
  attngen_tensor cu_seqlens_q; /* int32 [batch + 1], if the new tokens are ragged */
  attngen_tensor latent;       /* the new tokens', whose dtype picks the kernel; it is not read */
  attngen_tensor k;            /* their keys, in 16 bits or FP8: [..., heads, dim] */
  int32_t capacity;            /* tokens that a row of the page table spans */
  int32_t max_prefix_tokens;   /* the bound that a report names */
  int32_t covered;             /* tokens that the caller will load: at least that bound */
  attngen_tensor prefix_lens;  /* written: int32 [batch] */
} attngen_mla_prefix_params;

ATTNGEN_API attngen_status attngen_mla_prefix(const attngen_mla_prefix_params* params,
                                              const attngen_call* call);
ATTNGEN_API attngen_status attngen_mla_prefix_plan(const attngen_mla_prefix_params* params,
                                                   const attngen_call* call, attngen_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNGEN_MLA_CACHE_H_ */
