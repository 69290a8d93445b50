// Finds a token's slot in a paged cache for a kernel that writes there. Lengths and page ids come from
// device memory and may be anything, so a token that would land outside the cache gets no slot.
// The functions that take an alarm are for values in use, and report those that are bad.
#pragma once

#include <cstdint>

#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/ring.h"
#include "device/views.h"

namespace attngen {

constexpr int kSkippedSlot = -1;  // in a slot mapping

struct Slot {
  static constexpr int kNoPage = -1, kBadPage = -2;

  int page = kNoPage, offset = 0;

  HOST_DEVICE bool exists() const { return page >= 0; }
  HOST_DEVICE bool is_bad() const { return page == kBadPage; }  // and has been reported
};

struct PageMap {
  IndexTable table;
  const int32_t* starts;  // each sequence's first slot; may be null
  int capacity;           // slots that one row of the table spans
  int pages;              // in the cache
  Divisor page_size;
  Ring ring;

  HOST_DEVICE int start_of(int sequence) const { return starts ? starts[sequence] : 0; }

  // Whether a sequence has room for `length` tokens from its `start`. If it has not, `value` is reported as
  // failing `demand`, unless the start is at fault. A length of 0 or less is padding, and always fits.
  HOST_DEVICE bool has_room(int sequence, int start, int64_t length, const Alarm& alarm, Demand demand,
                            int64_t value) const {
    const bool starts_within = 0 <= start && start <= capacity;
    if (length <= 0 || (starts_within && length <= (ring.cycle.value ? INT32_MAX : capacity - start)))
      return true;
    alarm.raise(starts_within ? demand : Demand::kv_starts, sequence, starts_within ? value : start);
    return false;
  }
  HOST_DEVICE bool has_room(int sequence, int kv_len, const Alarm& alarm) const {
    return has_room(sequence, start_of(sequence), kv_len, alarm, Demand::kv_lens, kv_len);
  }

  HOST_DEVICE Slot of_token(int sequence, int64_t token) const {
    const int slot = slot_in_row(sequence, token);
    if (slot < 0) return {};
    return in_page(table.at(sequence, page_size.quotient(slot)), page_size.remainder(slot));
  }

  // Reports the page. That the token lies within the table is for has_room to say.
  HOST_DEVICE Slot of_token(int sequence, int64_t token, const Alarm& alarm) const {
    const int slot = slot_in_row(sequence, token);
    if (slot < 0) return {};
    const int page = table.at(sequence, page_size.quotient(slot));
    if (has_page(page)) return {page, page_size.remainder(slot)};
    alarm.raise(Demand::page_table, sequence, page);
    return {Slot::kBadPage};
  }

  // `slot` counts through the whole cache, as a slot mapping does.
  HOST_DEVICE Slot of_cache_slot(int64_t slot) const {
    if (slot < 0 || slot > INT32_MAX) return {};
    return in_page(page_size.quotient(int(slot)), page_size.remainder(int(slot)));
  }

  HOST_DEVICE Slot of_cache_slot(int64_t slot, int request, const Alarm& alarm) const {
    const Slot found = of_cache_slot(slot);
    if (found.exists() || slot == kSkippedSlot) return found;
    alarm.raise(Demand::slot_mapping, request, slot);
    return {Slot::kBadPage};
  }

  // Whether a later one of a sequence's `length` tokens takes this token's place in the ring.
  HOST_DEVICE bool is_displaced(int64_t token, int length) const {
    return ring.cycle.value != 0 && token >= ring.kept && token + ring.cycle.value < length;
  }

  HOST_DEVICE bool has_page(int page) const { return uint32_t(page) < uint32_t(pages); }
  HOST_DEVICE Slot in_page(int page, int offset) const {
    return {has_page(page) ? page : Slot::kNoPage, offset};
  }

  // Among the slots that the sequence's row of the table spans, or else -1.
  HOST_DEVICE int slot_in_row(int sequence, int64_t token) const {
    if (token < 0 || token > INT32_MAX) return -1;
    const int64_t start = start_of(sequence), slot = start + ring.slot(int(token));
    return 0 <= start && slot < capacity ? int(slot) : -1;
  }
};

}  // namespace attngen
