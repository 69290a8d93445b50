// Finds a token's slot in a paged cache for a kernel that writes there. Lengths and page ids come from
// device memory and may be anything, so a token that would land outside the cache gets no slot.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/ring.h"
#include "common/views.h"

namespace attngen {

struct Slot {
  int page = -1, offset = 0;

  HOST_DEVICE bool exists() const { return page >= 0; }
};

struct PageMap {
  IndexTable table;
  const int32_t* starts;  // each sequence's first slot; may be null
  int capacity;           // slots that one row of the table spans
  int pages;              // in the cache
  Divisor page_size;
  Ring ring;

  HOST_DEVICE Slot of_token(int sequence, int64_t token) const {
    if (token < 0 || token > INT32_MAX) return {};
    const int64_t slot = int64_t{ring.slot(int(token))} + (starts ? starts[sequence] : 0);
    if (slot < 0 || slot >= capacity) return {};
    return in_page(table.at(sequence, page_size.quotient(int(slot))), page_size.remainder(int(slot)));
  }

  // `slot` counts through the whole cache, as a slot mapping does.
  HOST_DEVICE Slot of_cache_slot(int64_t slot) const {
    if (slot < 0 || slot > INT32_MAX) return {};
    return in_page(page_size.quotient(int(slot)), page_size.remainder(int(slot)));
  }

  // Whether a later one of a sequence's `length` tokens takes this token's place in the ring.
  HOST_DEVICE bool is_displaced(int64_t token, int length) const {
    return ring.cycle.value != 0 && token >= ring.kept && token + ring.cycle.value < length;
  }

  HOST_DEVICE Slot in_page(int page, int offset) const { return {page < pages ? page : -1, offset}; }
};

}  // namespace attngen
