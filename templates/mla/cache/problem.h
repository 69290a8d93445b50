// Checked calls on a latent cache, as their kernels receive them. A warp takes one row of the cache, and each
// of its lanes a few 8-channel chunks.
#pragma once

#include "attention/merge/problem.h"
#include "cache/append_kv/problem.h"
#include "mla/problem.h"

namespace attngen::mla_cache {

using append_kv::kThreads, append_kv::kWarps;

constexpr int kLatentSpans = 2;  // loads of a warp that cover a latent; one covers k_pe
constexpr int kMaxLatentDim = kLatentSpans * kWarpLanes * Chunk::kChannels;
constexpr int kMaxRopeDim = kWarpLanes * Chunk::kChannels;

enum class Format { same, fp8, packed, v4 };

struct Packed {
  static constexpr int kLatentDim = mla::kPackedLatent, kRopeDim = mla::kPackedRope;
  static constexpr int kGroupChunks = mla::kPackedGroup / Chunk::kChannels;  // that share a scale
  static constexpr int kLatentChunks = kLatentDim / Chunk::kChannels;
  static constexpr int kScalesOffset = kLatentDim, kRopeOffset = mla::kPackedRopeOffset,
                       kBytes = mla::kPackedBytes;
};

struct Cache {
  Rows rows;
  mla::V4Rows v4_rows;  // in their place
  Format format;
  const float* scale;  // FP8 only; may be null

  HOST_DEVICE float scale_or_one() const { return scale ? *scale : 1.f; }
};

struct AppendProblem {
  append_kv::Problem tokens;  // their slots and angles; its only transfer is that of q_pe
  unsigned query_blocks;      // the first of the grid, which rotate q_pe
  Rows latent, k_pe, k_pe_out;
  int latent_chunks, rope_chunks;
  Cache cache;
};

struct Lengths {
  const int32_t* values;
  int batch;
  int most;  // a greater length counts as this
};

struct LoadProblem {
  Dtype dtype;
  Cache cache;
  PageMap page_map;
  Lengths kv_lens;
  int start, count, chunks;
  Rows out;
  const int32_t* cu_seqlens_q;
  int32_t *cu_seqlens, *narrowed_q;
  Alarm alarm;
};

struct PrefixProblem {
  Dtype dtype;
  const int32_t *kv_lens, *cu_seqlens_q;
  int batch, tokens;  // tokens: of each sequence, or in all if they are ragged
  int capacity, bound, covered;
  int32_t* prefix_lens;
  Rows keys;
  int heads, key_bytes;
  Alarm alarm;
};

struct AccumulateProblem {
  static constexpr int kPasses = 4;  // of a block; they share its search for the token's sequence

  Dtype dtype;
  Lengths prefix_lens;
  const int32_t* cu_seqlens_q;
  int start, count;
  int tokens, heads, chunks;
  int lane_bits;  // log2 of the lanes that share a row, which all belong to one warp
  Divisor blocks_per_token;
  merge::Format format;  // of part, running and out
  Rows part, part_stats, running, stats, wide, out;
  Divisor out_tokens;  // for each outer index of `out`, which alone may be batched

  HOST_DEVICE int pass_heads() const { return kThreads >> lane_bits; }
  HOST_DEVICE int block_heads() const { return kPasses * pass_heads(); }
};

}  // namespace attngen::mla_cache
