// One request's rows of a ragged tensor, from offsets that may hold anything.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace attngen {

struct RaggedRows {
  int first, count;  // always within the tensor, and clear of the request before
  bool is_bad;       // the offsets asked for more than that
  int bad_offset;

  // A request that ends where it starts, or earlier, is padding, whatever its offsets are. An offset past the
  // tensor is held against the request that it ends, whose rows then stop where the next offset says.
  HOST_DEVICE static RaggedRows of(const int32_t* offsets, int request, int requests, int total) {
    int earlier = greater(request - 1, 0), taken = offsets[earlier];
    const int begin = offsets[request], end = offsets[request + 1];
    if (end <= begin) return {clamp(begin, 0, total), 0, false, 0};
    NO_UNROLL
    while (taken == begin && earlier > 0) taken = offsets[--earlier];
    const int first = clamp(greater(begin, taken > total ? 0 : taken), 0, total);
    const int next = end > total && request + 1 < requests ? offsets[request + 2] : -1;
    const int last = clamp(next >= first ? next : end, first, total);
    return {first, last - first, first != begin || last != end, end > total ? end : begin};
  }
};

}  // namespace attngen
