// What a block does, and in which order. Each of its warpgroups works that out for itself.
#pragma once

#include "linear/chunks/params.h"

namespace attngen::linear::chunks {

// kBlockRows rows of one head's state, through one piece.
struct Work {
  const Piece& piece;
  int head, first_row;
};

struct Span {
  int request, head, first_channel;  // of V
  int row, count;                    // of its tokens
  int tokens_left;                   // in the piece, after these
  int checkpoint_slot;
};

// Pieces come longest first, so blocks take them back and forth to end together.
template <class Visit>
DEVICE void for_each_work(const Params& params, Visit visit) {
  const Pieces& pieces = params.pieces;
  const int count = params.summarises ? pieces.counts->split : pieces.counts->all;
  const unsigned items = count * params.heads.value * params.row_blocks.value;
  unsigned place = blockIdx.x;
  NO_UNROLL
  for (unsigned first = 0; first + place < items; first += gridDim.x, place = gridDim.x - 1 - place) {
    const int piece_head = params.row_blocks.quotient(first + place);
    const Piece& piece = (params.summarises ? pieces.split : pieces.all)[params.heads.quotient(piece_head)];
    if (params.summarises && piece.is_last) continue;
    visit(Work{piece, params.heads.remainder(piece_head),
               params.row_blocks.remainder(first + place) * kBlockRows});
  }
}

// A checkpoint ends a chunk, so a request that resumes from it meets the same chunks.
template <class Visit>
DEVICE void for_each_chunk(const Params& params, const Work& work, Visit visit) {
  const Batch& batch = params.problem.batch;
  const int request = work.piece.request, first_row = work.piece.first_row, end = work.piece.end;
  int token = work.piece.begin;
  Checkpoint checkpoint = Checkpoint::first_after(batch, request, params.summarises ? end : token);
  NO_UNROLL
  while (token < end) {
    const int row = first_row + token, count = lesser(lesser(end, checkpoint.offset) - token, kChunkTokens);
    token += count;
    int slot = kNoSlot;
    if (token == checkpoint.offset) slot = checkpoint.slot, checkpoint = checkpoint.next(batch, request);
    visit(Span{request, work.head, work.first_row, row, count, end - token, slot});
  }
}

}  // namespace attngen::linear::chunks
