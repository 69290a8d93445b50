// What a block does, and in which order. Each of its warpgroups works that out for itself.
#pragma once

#include "linear/chunks/params.h"

namespace attngen::linear::chunks {

// One or two sheets of one head's state, through one piece.
struct Work {
  const Piece& piece;
  int head, first_row, sheets;
};

struct Span {
  int request, head, first_channel;  // of V
  int row, count;                    // of its tokens
  int tokens_left;                   // in the piece, after these
  int checkpoint_slot;
};

// Pieces come longest first, so blocks take them back and forth to end together. Two sheets share the
// preparing of each chunk but take turns, so they are paired only if there are more of them than blocks.
template <int kMostSheets, class Visit>
DEVICE void for_each_work(const Params& params, Visit visit) {
  const Pieces& pieces = params.pieces;
  NO_UNROLL
  for (unsigned round = 0;; ++round) {  // all else is worked out anew, to spare registers
    const unsigned item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const unsigned heads =
        (params.summarises ? pieces.counts->split : pieces.counts->all) * params.heads.value;
    const int each = kMostSheets > 1 && heads * params.sheets.value > gridDim.x ? 2 : 1;
    const Divisor shares = each > 1 ? params.sheet_pairs : params.sheets;
    if (item >= heads * shares.value) return;
    const int piece_head = shares.quotient(item);
    const Piece& piece = (params.summarises ? pieces.split : pieces.all)[params.heads.quotient(piece_head)];
    if (params.summarises && piece.is_last) continue;
    const int sheet = shares.remainder(item) * each;
    visit(Work{piece, params.heads.remainder(piece_head), sheet * kSheetRows,
               lesser(each, params.sheets.value - sheet)});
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
