// What a block does. It draws one or two sheets of a head's state, takes them through a piece, and draws
// again.
#pragma once

#include "linear/chunks/params.h"

namespace attngen::linear::chunks {

constexpr int kAhead = 2 * kChunkTokens;  // of the tokens that are brought into L2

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
  int begin, answered;  // as in the piece. A summary answers none

  DEVICE bool starts_piece() const { return end - count == begin; }
  DEVICE bool answers() const { return end > answered; }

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

// The last coordinate of the span's tiles in a tensor map.
DEVICE int outer_of(const Params& params, const Span& span) {
  return params.problem.batch.offsets.data ? 0 : span.request;
}

DEVICE unsigned heads_of_all_pieces(const Params& params) {
  const Pieces::Counts& counts = *params.pieces.counts;
  return (params.summarises ? counts.split : counts.all) * params.heads.value;
}

// Two sheets share the preparing of each chunk, but slow one another, so they are paired only if there are
// more of them than blocks.
template <int kMostSheets>
DEVICE int sheets_per_block(const Params& params) {
  return kMostSheets > 1 && heads_of_all_pieces(params) * params.sheets.value > gridDim.x ? 2 : 1;
}

// Gives an empty span at the start of a piece, or of none. Pieces come longest first, and a block's first
// ticket is its number.
template <int kMostSheets>
DEVICE Span draw_work(const Params& params, bool is_first) {
  const Pieces& pieces = params.pieces;
  const bool summarises = params.summarises;
  const unsigned heads = heads_of_all_pieces(params);
  const int each = sheets_per_block<kMostSheets>(params);
  const Divisor shares = each > 1 ? params.sheet_pairs : params.sheets;
  NO_UNROLL
  for (;; is_first = false) {
    const unsigned ticket =
        is_first ? blockIdx.x : gridDim.x + atomicAdd(&pieces.counts->tickets[summarises], 1);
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
        Checkpoint::first_after(params.problem.batch, piece.request, summarises ? piece.end : piece.answered),
        &piece,
        piece.begin,
        summarises ? INT32_MAX : piece.answered};
  }
}

// One thread calls this. A block's first span follows none, so `span` is not read for it.
template <int kMostSheets>
DEVICE Span span_after(const Params& params, const Span& span, bool is_first) {
  if (!is_first && !span.count) return {};
  const bool draws = is_first || !span.tokens_left;
  return (draws ? draw_work<kMostSheets>(params, is_first) : span).next(params.problem.batch);
}

}  // namespace attngen::linear::chunks
