// Requests that share a prefix attend it in packs, whose rows together fill a tile. Each then attends the
// rest of its keys alone, and the combine kernel joins the two.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

// The code for packs makes a short call a tenth slower, so a kernel has it only if its spec asks.
#ifndef ATTNGEN_MLA_PACKS
#define ATTNGEN_MLA_PACKS true
#endif

namespace attngen::mla {

constexpr bool kKnowsPacks = ATTNGEN_MLA_PACKS;

struct Share {
  int steps;   // that the request leaves to its pack; 0 if it has none
  int member;  // its place in `members`
};

// The tables are in the workspace, and made anew by each call.
struct Packs {
  int size;  // the most members of a pack; 0 if the call shares nothing
  int most;  // packs; each has at least two members
  Divisor member_rows;
  int32_t* count;
  int32_t* members;  // [most, size]: requests, and then -1
  Share* shares;     // [requests]

  static Packs of(int requests, int request_rows, int tile_rows) {
    return {tile_rows / request_rows, requests / 2, Divisor::of(request_rows), nullptr, nullptr, nullptr};
  }
};

}  // namespace attngen::mla
