// How the kernels of one call hand on a shared prefix. The members' queries are gathered, a group after a
// group. The prefill kernel attends the shared keys with those, the decode kernel each member's own keys, and
// a last kernel joins the two.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen::shared {

// For each request.
struct Member {
  int keys;         // that are left to the group; 0 for a request that is attended alone
  int first_token;  // among the gathered ones
};

// For each gathered token: its place in q.
struct Origin {
  int request;  // -1 if it is attended alone after all
  int token;
};

// The decode kernel's results for the gathered tokens, not yet normalised.
struct OwnResults {
  float* data;
  int heads, channels;

  HOST_DEVICE static int row_floats(int channels) { return channels + 4; }
  HOST_DEVICE float* sums(int token, int head) const {
    return data + (int64_t{token} * heads + head) * row_floats(channels);
  }
  HOST_DEVICE float* total(int token, int head) const { return sums(token, head) + channels; }
};

struct Joining {
  const Origin* origins;
  OwnResults own;
};

}  // namespace attngen::shared
