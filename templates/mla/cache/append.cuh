// Rotates q_pe and k_pe, and writes the cache. The queries take append_kv's way, in blocks of their own.
#pragma once

#include "cache/append_kv/kernel.cuh"
#include "mla/cache/rows.cuh"

namespace attngen::mla_cache {

DEVICE Chunk& chunk_of(const Rows& rows, int outer, int inner, int index) {
  return reinterpret_cast<Chunk*>(rows.at(outer, inner, 0))[index];
}

// The whole warp calls this, each lane with the chunk of its own number.
template <Dtype kDtype>
DEVICE Chunk rotated(const append_kv::Rope& rope, const append_kv::Token& token, const Chunk& chunk) {
  struct {
    Chunk chunks[append_kv::kPasses];
  } spans[1] = {{{chunk}}};
  append_kv::Rotation<kDtype> rotation;
  rotation.load(rope, token, ptx::lane());
  if (!rope.interleaved) append_kv::Exchange<1>::publish(spans);
  rotation.apply(rope, spans[0].chunks, 0);
  return spans[0].chunks[0];
}

// cache[slot] = quantise(latent, RoPE(k_pe))
template <Dtype kDtype>
DEVICE void append_row(const AppendProblem& problem, int index) {
  const append_kv::Problem& tokens = problem.tokens;
  const int lane = ptx::lane(), outer = tokens.tokens.quotient(index), inner = tokens.tokens.remainder(index);
  const bool holds_k_pe = lane < problem.rope_chunks;

  // The loads are in flight while the token's sequence, slot and angles are looked up.
  Chunk latent[kLatentSpans] = {}, k_pe{};
  UNROLL
  for (int span = 0, chunk = lane; span < kLatentSpans; ++span, chunk += kWarpLanes) {
    if (chunk < problem.latent_chunks) latent[span] = chunk_of(problem.latent, outer, inner, chunk);
  }
  if (holds_k_pe) k_pe = chunk_of(problem.k_pe, outer, inner, lane);
  const float scale = problem.cache.scale_or_one();
  const append_kv::Token token = append_kv::find_token(tokens, outer, inner);
  if (!token.is_real) return;
  const Slot slot = append_kv::find_slot(tokens, token);

  if (tokens.rope.frequencies) k_pe = rotated<kDtype>(tokens.rope, token, k_pe);
  if (token.is_bad || slot.is_bad()) k_pe = nan_chunk<kDtype>();
  if (holds_k_pe && problem.k_pe_out.data) chunk_of(problem.k_pe_out, outer, inner, lane) = k_pe;
  if (!slot.exists()) return;
  if (!is_positive_and_finite(scale)) {
    if (lane == 0) tokens.alarm.raise_real(Demand::mla_cache_scale, kEveryRequest, scale);
    return;
  }
  const Row<kDtype> row(problem.cache, slot, scale);
  UNROLL
  for (int span = 0, chunk = lane; span < kLatentSpans; ++span, chunk += kWarpLanes)
    row.store_latent(chunk, latent[span], chunk < problem.latent_chunks);
  if (problem.rope_chunks) row.store_rest(problem.latent_chunks + lane, k_pe, holds_k_pe);
}

template <Dtype kDtype>
DEVICE void append(const AppendProblem& problem) {
  if (blockIdx.x < problem.query_blocks) return append_kv::transfer_groups<kDtype, 1>(problem.tokens);
  const int index = (blockIdx.x - problem.query_blocks) * kWarps + threadIdx.x / kWarpLanes;
  if (index < problem.tokens.rows) append_row<kDtype>(problem, index);
}

}  // namespace attngen::mla_cache
