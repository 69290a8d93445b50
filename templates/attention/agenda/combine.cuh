// Joins the parts of the tiles that a call's agendas split, whichever kernel attended them.
#pragma once

#include "attention/agenda/params.h"
#include "attention/prefill/combine.cuh"

namespace attngen::agenda {

using attention::Piece;
using attention::Tile;

template <Dtype kWideDtype>
struct AnyOutput {
  static constexpr Dtype kDtype = kWideDtype;
  static constexpr bool kIs8Bit = false;
  static constexpr Option kSage = Option::off, kSinks = Option::runtime, kReturnSoftmax = Option::runtime,
                          kQuantizedOutput = Option::runtime, kTokenSinks = Option::runtime,
                          kBias = Option::runtime;
};

// Adds what the decode kernel found in the request's own keys, and makes `tile` that of this row alone.
DEVICE Piece with_own_keys(const Piece& shared, const CombineParams& params, Tile& tile, int row,
                           int channel) {
  const attention::Query query = tile.query(row);
  const int token = tile.sequence.q_first + query.token;
  const shared::Origin origin = tile.exists(query) ? params.joining.origins[token] : shared::Origin{-1};
  const bool exists = origin.request >= 0;
  tile.sequence = {origin.request, origin.token, exists, exists};
  tile.first_head = query.head, tile.first_row = 0;
  if (!exists || channel >= params.problem.head_dim.v) return shared;
  const shared::OwnResults& own = params.joining.own;
  return Piece::join<2>(
      {shared, Piece::load(own.total(token, query.head), own.sums(token, query.head) + channel)});
}

DEVICE void combine(const CombineParams& params) {
  const Problem& problem = params.problem;
  // The planner has long ended. A block with nothing to do need not wait, so long as one does.
  const int blocks = *params.split_count * params.blocks_per_tile.value;
  if (blockIdx.x > 0 && blockIdx.x >= blocks) return;
  ptx::follow_previous_kernel();
  NO_UNROLL
  for (int block = blockIdx.x; block < blocks; block += gridDim.x) {
    prefill::SplitTile split = params.splits[params.blocks_per_tile.quotient(block)];
    const int thread = params.blocks_per_tile.remainder(block) * kThreads + threadIdx.x;
    int row = params.row_threads.quotient(thread);
    const int channel = params.row_threads.remainder(thread) * 8;
    if (split.parts == 0) continue;
    Piece piece = prefill::joined_parts(split, row, channel);
    if (params.joining.origins) piece = with_own_keys(piece, params, split.tile, row, channel), row = 0;
    problem.wide_dtype == Dtype::bf16
        ? piece.write_output<AnyOutput<Dtype::bf16>>(problem, split.tile, row, channel)
        : piece.write_output<AnyOutput<Dtype::fp16>>(problem, split.tile, row, channel);
  }
}

}  // namespace attngen::agenda
