// Checked calls on a latent cache, as their kernels receive them. A warp takes one row of the cache, and each
// of its lanes a few 8-channel chunks.
#pragma once

#include "cache/append_kv/problem.h"
#include "mla/problem.h"

namespace attngen::mla_cache {

using append_kv::kThreads, append_kv::kWarps;

constexpr int kLatentSpans = 2;  // loads of a warp that cover a latent; one covers k_pe
constexpr int kMaxLatentDim = kLatentSpans * kWarpLanes * Chunk::kChannels;
constexpr int kMaxRopeDim = kWarpLanes * Chunk::kChannels;

enum class Format { same, fp8, packed };

struct Packed {
  static constexpr int kLatentDim = mla::kPackedLatent, kRopeDim = mla::kPackedRope;
  static constexpr int kGroupChunks = mla::kPackedGroup / Chunk::kChannels;  // that share a scale
  static constexpr int kLatentChunks = kLatentDim / Chunk::kChannels;
  static constexpr int kScalesOffset = kLatentDim, kRopeOffset = mla::kPackedRopeOffset,
                       kBytes = mla::kPackedBytes;
};

struct Cache {
  Rows rows;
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

struct LoadProblem {
  Dtype dtype;
  Cache cache;
  PageMap page_map;
  const int32_t* kv_lens;
  int batch, start, count, chunks;
  Rows out;
  int32_t* cu_seqlens;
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

}  // namespace attngen::mla_cache
