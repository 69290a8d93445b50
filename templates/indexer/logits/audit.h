// Finds the requests that hold a bad value, and overwrites a block's share of their logits with NaN.
//
// The products do not wait for it: they clip lengths and read zeros for a missing page. As several blocks
// share a request, each looks at all of its pages. A block's warps split those, and need not agree.
#pragma once

#include "indexer/logits/scheduler.h"

namespace attngen::indexer {

// `Warp` has kLanes, lane(), any(bool) and largest(int), and fill_with_nan(row, keys), which waits for the
// block's own logits.
template <class Warp>
class Audit {
 public:
  HOST_DEVICE Audit(const Problem& problem, Warp warp, int index, int warps)
      : problem_(problem),
        warp_(warp),
        thread_(index * Warp::kLanes + warp.lane()),
        threads_(warps * Warp::kLanes) {}

  HOST_DEVICE void run(int block, int blocks) const {
    if (!problem_.is_paged() && !problem_.needs_whole_ranges) return;
    Scheduler scheduler(problem_, block, blocks);
    for (Segment segment; scheduler.advance_even_to_empty(segment);) {
      const int request_rows = problem_.queries.next_n.value > 1 ? segment.rows : 1;
      NO_UNROLL
      for (int row = segment.first_row; row < segment.first_row + segment.rows; row += request_rows)
        if (warp_.any(problem_.is_paged() ? has_bad_paging(row, segment.longest_row) : has_long_range(row)))
          fill_with_nan(row, request_rows, segment.keys);
    }
  }

  // The row's keys come from the pages of `loaded_row`. Only some threads may find a bad page.
  HOST_DEVICE bool has_bad_paging(int row, int loaded_row) const {
    const Sequences& queries = problem_.queries;
    const int sequence = queries.next_n.quotient(row), length = longest_length(sequence);
    if (length > problem_.page_map.capacity) {
      if (thread_ == 0) report(Demand::kv_lens, sequence, length);
      return true;
    }
    if (is_cut_short(sequence, length)) return true;
    const int keys = lesser(length, problem_.key_count);
    return keys > 0 && has_bad_page(sequence, queries.next_n.quotient(loaded_row),
                                    problem_.page_map.page_size.quotient(keys - 1) + 1);
  }

 private:
  static constexpr int kLoadsInFlight = 8;

  HOST_DEVICE bool has_long_range(int row) const {
    const Range keys = problem_.whole_range_of(row);
    return is_cut_short(row, keys.end - keys.start);
  }

  HOST_DEVICE bool is_cut_short(int request, int keys) const {
    if (!problem_.needs_whole_ranges || keys <= problem_.columns) return false;
    if (thread_ == 0) report(Demand::index_max_keys, request, keys);
    return true;
  }

  HOST_DEVICE int longest_length(int sequence) const {
    const Sequences& queries = problem_.queries;
    int longest = 0;
    NO_UNROLL
    for (int token = warp_.lane(); token < (queries.shortening ? 1 : queries.next_n.value);
         token += Warp::kLanes)
      longest = greater(longest, queries.given_length(sequence, token));
    return warp_.largest(longest);
  }

  HOST_DEVICE bool has_bad_page(int sequence, int loaded_sequence, int entries) const {
    const PageMap& map = problem_.page_map;
    int bad_entry = -1;
    NO_UNROLL
    for (int first = thread_; first < entries; first += kLoadsInFlight * threads_) {
      int own[kLoadsInFlight], loaded[kLoadsInFlight];
      const auto entry = [&](int i) { return lesser(first + i * threads_, entries - 1); };
      UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        own[i] = map.table.at(sequence, entry(i));
        loaded[i] = map.table.at(loaded_sequence, entry(i));
      }
      UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        if (!map.has_page(own[i]) || own[i] != loaded[i]) bad_entry = entry(i);
    }
    if (bad_entry < 0) return false;
    const int page = map.table.at(sequence, bad_entry);
    const bool is_other_page = problem_.queries.indices && map.has_page(page);
    report(is_other_page ? Demand::index_runs : Demand::page_table, sequence,
           is_other_page ? problem_.queries.indices[sequence] : page);
    return true;
  }

  HOST_DEVICE void report(Demand demand, int request, int value) const {
    problem_.alarm.raise(demand, problem_.first_request + request, value);
  }

  HOST_DEVICE void fill_with_nan(int first_row, int rows, Range share) const {
    NO_UNROLL
    for (int row = first_row; row < first_row + rows; ++row) {
      const Range keys = problem_.keys_of(row);
      warp_.fill_with_nan(row, {greater(keys.start, share.start), lesser(keys.end, share.end)});
    }
  }

  const Problem& problem_;
  Warp warp_;
  int thread_, threads_;
};

}  // namespace attngen::indexer
