// One request's rows of a ragged tensor, from offsets that may hold anything.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace attngen {

struct RaggedRows {
  int first, count;  // always within the tensor, and clear of the request before
  bool is_bad;       // the offsets asked for more than that
  int bad_offset;

  // A request that ends where it starts, or earlier, is padding, whatever its offsets are. An offset past the
  // tensor is held against the request that it ends, whose rows then stop where the next offset says.
  template <class Offsets>
  HOST_DEVICE static RaggedRows of(Offsets offsets, int request, int requests, int total) {
    int earlier = greater(request - 1, 0);
    const int begin = offsets[request];
    if (offsets[request + 1] > begin) {
      NO_UNROLL
      while (earlier > 0 && offsets[earlier] == begin) --earlier;
    }
    return after(offsets[earlier], offsets, request, requests, total);
  }

  // Without offsets, each request has `each` rows.
  HOST_DEVICE static RaggedRows of_either(const int32_t* offsets, int request, int requests, int total,
                                          int each) {
    return offsets ? of(offsets, request, requests, total) : RaggedRows{request * each, each, false, 0};
  }

  // Without a branch, but blind to an overlap that has empty requests between its two.
  HOST_DEVICE static RaggedRows at_a_glance(const int32_t* offsets, int request, int requests, int total) {
    return after(offsets[greater(request - 1, 0)], offsets, request, requests, total);
  }

 private:
  template <class Offsets>
  HOST_DEVICE static RaggedRows after(int taken, Offsets offsets, int request, int requests, int total) {
    const int begin = offsets[request], end = offsets[request + 1],
              next = offsets[lesser(request + 2, requests)];
    const int first = clamp(greater(begin, taken > total ? 0 : taken), 0, total);
    const int last = end <= begin ? first : clamp(end > total && next >= first ? next : end, first, total);
    return {first, last - first, begin < end && (first != begin || last != end), end > total ? end : begin};
  }
};

}  // namespace attngen
