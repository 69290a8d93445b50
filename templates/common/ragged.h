// One request's rows of a ragged tensor, from offsets that may hold anything.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace attngen {

struct RaggedRows {
  int first, count;  // always within the tensor, and clear of the request before
  bool is_bad;       // the offsets asked for more than that
  int bad_offset;

  // A request that ends where it starts, or earlier, is padding, whatever its offsets are.
  HOST_DEVICE static RaggedRows of(const int32_t* offsets, int request, int total) {
    const int begin = offsets[request], end = offsets[request + 1];
    const int floor = greater(offsets[greater(request - 1, 0)], 0);
    const int first = lesser(greater(begin, floor), total), last = clamp(end, first, total);
    return {first, last - first, begin < end && (first != begin || last != end), last != end ? end : begin};
  }
};

}  // namespace attngen
