// What a block does. It draws one or two sheets of a head's state, takes them through a piece, and draws
// again.
#pragma once

#include "linear/chunks/params.h"

namespace attngen::linear::chunks {

// One chunk of that. A span of no tokens ends the block.
struct alignas(16) Span {
  int row, count;   // of its tokens
  int tokens_left;  // in the piece, after these
  int checkpoint_slot;
  int request, head;
  int first_row, sheets;  // of the state, whose rows are V's channels
  int end;                // among the request's tokens
  Checkpoint coming;
  const Piece* piece;

  // A checkpoint ends a chunk, so a request that resumes from it meets the same chunks.
  DEVICE int next_count() const { return lesser(lesser(tokens_left, coming.offset - end), kChunkTokens); }

  DEVICE Span next(const Batch& batch) const {
    Span span = *this;
    span.row += count, span.count = next_count();
    span.end += span.count, span.tokens_left -= span.count;
    span.checkpoint_slot = kNoSlot;
    if (span.end == coming.offset)
      span.checkpoint_slot = coming.slot, span.coming = coming.next(batch, request);
    return span;
  }
};

// Gives an empty span at the start of a piece, or of none. One thread calls this.
//
// Pieces come longest first. Two sheets share the preparing of each chunk, but slow one another, so they are
// paired only if there are more of them than blocks.
template <int kMostSheets>
DEVICE Span draw_work(const Params& params) {
  const Pieces& pieces = params.pieces;
  const bool summarises = params.summarises;
  const unsigned heads = (summarises ? pieces.counts->split : pieces.counts->all) * params.heads.value;
  const int each = kMostSheets > 1 && heads * params.sheets.value > gridDim.x ? 2 : 1;
  const Divisor shares = each > 1 ? params.sheet_pairs : params.sheets;
  NO_UNROLL
  for (;;) {
    const unsigned ticket = atomicAdd(&pieces.counts->tickets[summarises], 1);
    if (ticket >= heads * shares.value) return {};
    const int piece_head = shares.quotient(ticket), sheet = shares.remainder(ticket) * each;
    const Piece& piece = (summarises ? pieces.split : pieces.all)[params.heads.quotient(piece_head)];
    if (summarises && !piece.successors) continue;
    return {
        piece.first_row + piece.begin,
        0,
        piece.end - piece.begin,
        kNoSlot,
        piece.request,
        params.heads.remainder(piece_head),
        sheet * kSheetRows,
        lesser(each, params.sheets.value - sheet),
        piece.begin,
        Checkpoint::first_after(params.problem.batch, piece.request, summarises ? piece.end : piece.begin),
        &piece};
  }
}

template <int kMostSheets>
DEVICE Span span_after(const Params& params, const Span& span) {
  return (span.tokens_left ? span : draw_work<kMostSheets>(params)).next(params.problem.batch);
}

}  // namespace attngen::linear::chunks
