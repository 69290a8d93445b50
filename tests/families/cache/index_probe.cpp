// The cache kernels' index arithmetic, for tests on the host.
#include "cache/append_kv/problem.h"

using namespace attngen;

// Returns page * page_size + offset, or -1.
extern "C" int64_t slot_written(const int32_t* table, int width, int pages, int page_size, int32_t start,
                                int kept, int ring_size, int64_t token, int length) {
  const Ring ring{kept, ring_size ? Divisor::of(ring_size - kept) : Divisor{}};
  const PageMap map{{table, 0}, &start, width * page_size, pages, Divisor::of(page_size), ring};
  const Slot slot = map.is_displaced(token, length) ? Slot{} : map.of_token(0, token);
  return slot.exists() ? int64_t{slot.page} * page_size + slot.offset : -1;
}

extern "C" int position_row(int time, int height, int width, bool interleaved, int frequency) {
  return append_kv::Sections{time, height, width, interleaved}.row_of(frequency);
}
