// One block lists the pieces of the long requests, by a counting sort on classes of length. The order within
// a class may differ from run to run, and decides only which block takes a piece.
#pragma once

#include "device/minifloat.h"
#include "device/ptx/warp.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

// Four for each power of two, the longest first.
DEVICE int class_of(int chunks) {
  return kThreads - 1 - int((bit_cast<uint32_t>(float(chunks)) - bit_cast<uint32_t>(1.f)) >> 21);
}

DEVICE void plan_pieces(const Params& params) {
  enum Pass { kSumming, kCounting, kListing };
  __shared__ int places[kThreads], of_warps[kWarps], split_count;
  __shared__ unsigned long long all_chunks;
  const Batch& batch = params.problem.batch;
  const Pieces& pieces = params.pieces;
  int piece_count = 0;
  places[threadIdx.x] = 0;
  if (threadIdx.x == 0) all_chunks = split_count = 0;

  NO_UNROLL
  for (int pass = pieces.slots ? kSumming : kCounting; pass <= kListing; ++pass) {
    __syncthreads();
    if (pass == kListing) {
      const int own = places[threadIdx.x];
      int before = ptx::inclusive_sum(own) - own;
      if (ptx::lane() == kWarpLanes - 1) of_warps[threadIdx.x / kWarpLanes] = before + own;
      __syncthreads();
      UNROLL
      for (unsigned warp = 0; warp < kWarps; ++warp) {
        if (warp < threadIdx.x / kWarpLanes) before += of_warps[warp];
        piece_count += of_warps[warp];
      }
      places[threadIdx.x] = before;
      __syncthreads();
    }
    NO_UNROLL
    for (int index = threadIdx.x; index < batch.requests; index += kThreads) {
      const Request request(batch, index, params.alarm);
      if (request.is_bad || request.length <= params.longest) continue;
      const int chunks = (request.length - 1) / kChunkTokens + 1;
      if (pass == kSumming) {
        atomicAdd(&all_chunks, chunks);
        continue;
      }
      const int each = ceil_div(chunks, pieces.slots ? pieces_for(chunks, all_chunks, pieces.slots) : 1);
      const bool is_relayed = pieces.relays(request.length);
      const int count = is_relayed ? 2 : ceil_div(chunks, each),
                place = atomicAdd(&places[class_of(each)], count);
      if (pass == kCounting) continue;

      const bool is_split = count > 1 && !is_relayed;
      const int first_summary = is_split ? atomicAdd(&split_count, count) : kNotSplit;
      const int tokens = (is_relayed ? handover_of(chunks) : each) * kChunkTokens;
      NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const bool is_last = i == count - 1;
        const Piece piece{index,
                          request.first,
                          is_relayed ? 0 : i * tokens,
                          i * tokens,
                          is_last ? request.length : (i + 1) * tokens,
                          request.read_slot,
                          is_last ? request.write_slot : kNoSlot,
                          is_relayed ? 0 : first_summary + i,
                          count - 1 - i};
        pieces.all[place + i] = piece;
        if (is_split) pieces.split[piece.summary] = piece;
      }
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *pieces.counts = {piece_count, split_count};
}

}  // namespace attngen::linear::step
