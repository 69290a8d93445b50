// The index arithmetic of the backward pass: what a tile visits, in which steps, and under which ticket.
#pragma once

#include "attention/backward/problem.h"
#include "attention/parts/tile.h"

namespace attngen::backward {

using Span = attention::KeySpan;

// What causality, the window and chunks leave: the keys that a query sees, or the queries that see a key.
// Neither end falls as the row rises.
HOST_DEVICE Span keys_of(const attention::Problem& problem, const Sequence& sequence, int token) {
  return attention::reach_of<attention::AnyConfig>(problem, sequence.prefix() + token);
}

HOST_DEVICE Span queries_of(const attention::Problem& problem, const Sequence& sequence, int key) {
  int before = problem.window_right, after = problem.window_left;
  if (problem.chunk.value) {
    const int into_chunk = problem.chunk.remainder(key);
    before = lesser(before, into_chunk);
    after = lesser(after, problem.chunk.value - 1 - into_chunk);
  }
  return {key - sequence.prefix() - before, key - sequence.prefix() + after + 1};
}

HOST_DEVICE int first_key_in_use(const attention::Problem& problem, const Sequence& sequence) {
  const int first = greater(keys_of(problem, sequence, 0).first, 0);
  if (first == 0 || !problem.key_ranges.data) return first;
  return lesser(first, attention::hull_of_key_ranges(problem, sequence, 0, sequence.q_len).first);
}

// Holds `held` keys, and streams whole slots of `width` queries. The heads are still to be set.
HOST_DEVICE Item key_tile(const attention::Problem& problem, const Request& request, int tile, int held,
                          int width) {
  const Sequence& sequence = request.sequence;
  Item item{sequence};
  item.first = request.first_key + tile * held;
  item.count = lesser(sequence.kv_len - item.first, held);
  const Span lowest = queries_of(problem, sequence, item.first);
  const Span highest = queries_of(problem, sequence, item.first + item.count - 1);
  const bool may_be_any = problem.key_ranges.data;
  item.begin = may_be_any ? 0 : greater(lowest.first, 0) / width * width;
  item.end = may_be_any ? sequence.q_len : lesser(highest.end, sequence.q_len);
  item.end = lesser(round_up(item.end, width), sequence.q_len);
  // Rows past the last query have no weight, and so need no mask.
  item.clear_begin = item.count == held ? highest.first : kUnbounded;
  item.clear_end = lowest.end < sequence.q_len ? lowest.end : sequence.q_len + width;
  item.turn = tile;
  if (tile > 0) item.shared_end = queries_of(problem, sequence, item.first - 1).end;
  const bool is_last = item.first + held >= sequence.kv_len;
  item.next_begin = is_last
                        ? kUnbounded
                        : greater(queries_of(problem, sequence, item.first + held).first, 0) / width * width;
  return item;
}

// Holds `held` queries, and streams keys.
HOST_DEVICE Item query_tile(const attention::Problem& problem, const Request& request, int tile, int held) {
  const Sequence& sequence = request.sequence;
  Item item{sequence};
  item.first = tile * held;
  item.count = lesser(sequence.q_len - item.first, held);
  const Span lowest = keys_of(problem, sequence, item.first);
  const Span highest = keys_of(problem, sequence, item.first + item.count - 1);
  const Span ranges = problem.key_ranges.data
                          ? attention::hull_of_key_ranges(problem, sequence, item.first, item.first + held)
                          : Span{kUnbounded, 0};
  item.begin = greater(lesser(lowest.first, ranges.first), request.first_key);
  item.end = clamp(greater(highest.end, ranges.end), item.begin, sequence.kv_len);
  item.clear_begin = highest.first;
  item.clear_end = lesser(lowest.end, item.end);
  return item;
}

HOST_DEVICE int step_count(const Item& item, int width) {
  return greater(ceil_div(item.end - item.begin, width), 1) * item.heads;
}

struct alignas(16) Step {
  int first, head;
  int is_masked, is_last;
};

// All heads take a stretch of the streamed rows before any takes the next.
HOST_DEVICE Step step_at(const Item& item, int index, int width) {
  const uint32_t place = item.ascends ? index : item.steps - 1 - index,
                 stretch = place / uint32_t(item.heads);
  const int first = item.begin + stretch * width;
  return {first, int(item.first_head + place - stretch * item.heads),
          first < item.clear_begin || first + width > item.clear_end, index == item.steps - 1};
}

// The request that has `tile`, of those whose first tiles are `offsets`.
HOST_DEVICE int owner_of_tile(const int32_t* offsets, int batch, int tile) {
  int first = 0, last = batch - 1;
  while (first < last) {
    const int middle = first + (last - first + 1) / 2;
    offsets[middle] <= tile ? first = middle : last = middle - 1;
  }
  return first;
}

struct Ticket {
  int number, in_section;
};

// Within a request and a lane, tickets rise with `index`.
HOST_DEVICE Ticket ticket_of(const Tiling& tiling, int batch, int request, int index, int lane) {
  const auto [offsets, items, order] = tiling;
  const int first = request - request % order.bunch_requests,
            end = lesser(first + order.bunch_requests, batch);
  const int remaining = offsets[request + 1] - offsets[request] - index;
  int earlier = 0;
  for (int other = first; other < end; ++other)
    earlier += greater(offsets[other + 1] - offsets[other] - remaining + (other < request), 0);
  const int first_lane = lane - lane % order.section_lanes;
  const int in_section = earlier * lesser(order.section_lanes, order.lanes - first_lane) + lane - first_lane;
  return {offsets[first] * order.lanes + first_lane * (offsets[end] - offsets[first]) + in_section,
          in_section};
}

}  // namespace attngen::backward
