// A tile checks the pages that it reads. For a bad one to spoil all of its request, a tile must also know
// about those that only the request's other tiles read.
#pragma once

#include "attention/parts/gather.cuh"

namespace attngen::prefill {

// A block waits for this before its first tile of a request, so many loads are in flight at once.
template <class Config>
DEVICE uint32_t largest_page(const attention::Problem& problem, const attention::Sequence& sequence,
                             attention::KeySpan keys) {
  constexpr int kLoadsAtOnce = Config::kRows > 128 ? 4 : 8;  // three consumers leave few registers
  const int32_t* row = problem.page_table.data + sequence.index * problem.page_table.row_stride;
  const int last = problem.page_size.quotient(sequence.kv_first + keys.end - 1);
  uint32_t largest = 0;
  NO_UNROLL
  for (int column = problem.page_size.quotient(sequence.kv_first + keys.first) + ptx::lane(); column <= last;
       column += 32 * kLoadsAtOnce) {
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i)
      largest = greater<uint32_t>(largest, row[lesser(column + 32 * i, last)]);
  }
  return largest;
}

// One whole warp calls this.
template <class Config>
DEVICE bool has_bad_page(const attention::Problem& problem, const attention::Sequence& sequence,
                         attention::KeySpan keys) {
  if (keys.first >= keys.end) return false;
  bool is_bad = false;
  if (enabled(Config::kBeams, problem.cache_indirection.data) ||
      enabled(Config::kRing, problem.ring.cycle.value)) {
    NO_UNROLL
    for (int column = ptx::lane(); column < keys.end - keys.first; column += 32)
      is_bad |=
          attention::locate_key<Config>(problem, sequence, keys, column).template is_bad<Config>(problem);
  } else {
    is_bad = largest_page<Config>(problem, sequence, keys) >= problem.page_limit;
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
