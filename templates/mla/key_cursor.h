// Walks a request's keys: through its pages in a dense call, and through each pool's list or range in a
// sparse one.
#pragma once

#include "mla/problem.h"

namespace attngen::mla {

// A `row` counts from the cursor, and stays within its step.
struct KeyCursor {
  const int32_t* entries;  // pages or slots
  int pool, position, count;
  int extra;      // the second pool's count, while that pool is still to come
  int first_key;  // of a range

  HOST_DEVICE static KeyCursor at(const Problem& problem, int request, KeyCounts counts, int key) {
    KeyCursor cursor{problem.entries(0, request),  0, 0, counts.first, counts.extra,
                     problem.first_key(0, request)};
    cursor.advance(problem, request, key);
    return cursor;
  }

  HOST_DEVICE void advance(const Problem& problem, int request, int keys) {
    position += keys;
    if (extra == 0 || position < round_up(count, kStepKeys)) return;
    *this = {problem.entries(1, request),  1, position - round_up(count, kStepKeys), extra, 0,
             problem.first_key(1, request)};
  }

  HOST_DEVICE bool has(int row) const { return position + row < count; }
  HOST_DEVICE int key(int row) const { return (kHasV4Options ? first_key : 0) + position + row; }

  HOST_DEVICE const int32_t* entry(const Problem& problem, int row) const {
    const Divisor& page_size = problem.pools[kHasV4Options ? pool : 0].page_size;
    return entries + uint32_t(problem.is_paged(pool) ? page_size.quotient(key(row)) : position + row);
  }

  // The key's page or slot. It is apart from `address`, so that the load can start early.
  HOST_DEVICE int look_up(const Problem& problem, int row) const {
    return has(row) ? *entry(problem, row) : -1;
  }

  // Null for a key that is to be skipped.
  HOST_DEVICE const char* address(const Problem& problem, int row, int looked_up, int part) const {
    const Pool& own = problem.pools[pool];
    const Rows& rows = own.parts[part];
    const uint32_t slot = problem.is_paged(pool) ? key(row) : looked_up;
    const uint32_t quotient = own.page_size.quotient(slot), offset = slot - quotient * own.page_size.value;
    const uint32_t page = problem.is_paged(pool) ? looked_up : quotient;
    const char* found = rows.data + page * uint64_t(rows.outer_stride) + offset * uint64_t(rows.token_stride);
    return (looked_up >= 0) & (page < uint32_t(own.pages)) ? found : nullptr;
  }
};

}  // namespace attngen::mla
