// A tile checks the pages that it reads. For a bad one to spoil all of its request, a tile must also know
// about those that only the request's other tiles read.
#pragma once

#include "attention/parts/gather.cuh"

namespace attngen::prefill {

// A block waits for the check before its first tile of a request, so many loads are in flight at once.
template <int kLoadsAtOnce, class PageAt>
DEVICE uint32_t largest_page(int first, int last, PageAt page_at) {
  uint32_t largest = 0;
  NO_UNROLL
  for (int index = first + ptx::lane(); index <= last; index += 32 * kLoadsAtOnce) {
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i)
      largest = greater<uint32_t>(largest, page_at(lesser(index + 32 * i, last)));
  }
  return largest;
}

// Of the slots from `first` to `last`. A bad beam counts as a bad page; the tile that meets it reports it.
template <class Config>
DEVICE uint32_t largest_page_of_slots(const attention::Problem& problem, int request, int first, int last) {
  const Divisor page_size = problem.page_size;
  if (enabled(Config::kBeams, problem.cache_indirection.data)) {
    if (last >= problem.beam_slots) return ~0u;
    const int first_beam = request - request % problem.beams;
    return largest_page<4>(first, last, [&](int slot) {
      const uint32_t beam = problem.cache_indirection.at(request, slot),
                     is_good = beam < uint32_t(problem.beams);
      return problem.page_table.at(first_beam + beam * is_good, page_size.quotient(slot)) | (is_good - 1);
    });
  }
  constexpr int kLoadsAtOnce = Config::kRows > 128 ? 4 : 8;  // three consumers leave few registers
  const int32_t* row = problem.page_table.data + request * problem.page_table.row_stride;
  return largest_page<kLoadsAtOnce>(page_size.quotient(first), page_size.quotient(last),
                                    [=](int column) { return row[column]; });
}

// One whole warp calls this.
template <class Config>
DEVICE bool has_bad_page(const attention::Problem& problem, const attention::Sequence& sequence,
                         attention::KeySpan keys) {
  const Ring ring = Config::kRing == Option::off ? Ring{} : problem.ring;
  bool is_bad = false;
  NO_UNROLL
  while (keys.first < keys.end) {
    const int slot = ring.slot(keys.first), run = ring.slots_in_a_row(slot, keys.end - keys.first);
    const int first = sequence.kv_first + slot;
    is_bad |=
        largest_page_of_slots<Config>(problem, sequence.index, first, first + run - 1) >= problem.page_limit;
    keys.first += run;
    if (Config::kRing == Option::off) break;
  }
  return __any_sync(ptx::kAllLanes, is_bad);
}

// Those are the keys that the window leaves behind from the first query to the last, and those that only
// later queries see. Neither are more than the queries.
template <class Config>
DEVICE bool has_bad_unshared_page(const attention::Problem& problem, const attention::Sequence& sequence) {
  bool is_bad = false;
  NO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const attention::KeySpan first = attention::reach_of<Config>(problem, sequence.prefix());
    const attention::KeySpan keys =
        side == 0
            ? attention::KeySpan{first.first, attention::reach_of<Config>(problem, sequence.kv_len - 1).first}
            : attention::KeySpan{first.end, sequence.kv_len};
    is_bad |= has_bad_page<Config>(problem, sequence, {greater(keys.first, 0), keys.end});
  }
  return is_bad;
}

}  // namespace attngen::prefill
