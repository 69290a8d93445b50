// A tile checks the pages that it reads. For a bad one to spoil all of its request, a tile must also know
// about those that only the request's other tiles read.
#pragma once

#include "attention/parts/gather.cuh"

namespace attngen::prefill {

// One whole warp calls this.
template <class Config>
DEVICE bool has_bad_page(const attention::Problem& problem, const attention::Sequence& sequence,
                         attention::KeySpan keys) {
  const bool by_key = enabled(Config::kBeams, problem.cache_indirection.data) ||
                      enabled(Config::kRing, problem.ring.cycle.value);
  const int stride = by_key ? 1 : problem.page_size.value;
  const int probes = keys.first >= keys.end ? 0
                     : by_key               ? keys.end - keys.first
                                            : problem.page_size.ceiling(keys.end - keys.first) + 1;
  bool is_bad = false;
  NO_UNROLL
  for (int probe = ptx::lane(); probe < probes; probe += 32) {
    const int column = lesser(probe * stride, keys.end - 1 - keys.first);
    is_bad |= attention::locate_key<Config>(problem, sequence, keys, column).template is_bad<Config>(problem);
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
