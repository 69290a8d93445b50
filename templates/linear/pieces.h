// How the long requests of a call are shared out. The planner lists pieces on the device, longest first. A
// piece is a whole request, unless that would leave most of the card idle.
//
// Splitting is exact. A piece maps a state S to S M + Z, where Z is its last state from zeros, and M its last
// state from the identity with v = 0. A first launch finds these summaries, a second chains them, and the
// third runs each piece from its true state. In Mamba-2, M is a number.
//
// Where the card has room for only two pieces, a request is relayed instead. Both start from a copy of its
// first state, and the second runs through the first's tokens without their results, which is quicker.
#pragma once

#include "linear/problem.h"

namespace attngen::linear {

constexpr int kChunkTokens = 64;
constexpr int kSheetRows = 64;  // of a state. Its sheets are independent of one another
constexpr int kNotSplit = -1;

// Fewer pieces do not repay their summaries, which are twice the work of the results.
constexpr int kFewestPieces = 4, kFewestPieceChunks = 4;

// A chunk without results takes two thirds of the time, so the two pieces of a relay end together.
HOST_DEVICE int handover_of(int chunks) { return chunks - chunks / 4; }

struct Piece {
  int request, first_row;
  int begin, answered, end;  // among the request's tokens. Results start at `answered`
  int read_slot, write_slot;
  int summary;     // its slot in the summaries, or kNotSplit
  int successors;  // in its request
};

struct Pieces {
  struct Counts {
    int all, split;
    unsigned tickets[2];  // drawn so far for the results, and for the summaries
  };

  Counts* counts;
  Piece* all;
  Piece* split;       // by their slots
  Reals ends;         // [slot, head, row]: Z, and once chained the state that the piece starts from
  Reals maps;         // [slot, head, row]: M
  int slots;          // as many pieces of all heads as run at once, or 0 if nothing may be split
  int least_relayed;  // tokens, which only one request can have; or 0. Its first state is in slot 0 of `ends`

  HOST_DEVICE bool relays(int tokens) const { return least_relayed && tokens >= least_relayed; }
};

// How many pieces a request of `chunks` gets, in a call of `all_chunks`. They sum to at most `slots`.
HOST_DEVICE int pieces_for(int chunks, int64_t all_chunks, int slots) {
  int count = lesser(int(int64_t{chunks} * slots / all_chunks), chunks / kFewestPieceChunks);
  while (int64_t{count} * count > 2 * chunks) --count;  // a link of the chain takes as long as a chunk does
  return count < kFewestPieces ? 1 : count;
}

}  // namespace attngen::linear
