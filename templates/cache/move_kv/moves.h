// Which token an entry of `accepted` or `chosen` moves where, whatever the entry holds.
#pragma once

#include "cache/move_kv/problem.h"

namespace attngen::move_kv {

// Neither slot exists if the entry moves nothing.
struct Move {
  Slot from, to;
  bool is_bad = false;
};

HOST_DEVICE Move move_between(const PageMap& map, int sequence, int64_t source, int64_t destination) {
  const Slot from = map.of_token(sequence, source), to = map.of_token(sequence, destination);
  return {from, to, !from.exists() || !to.exists()};
}

// A ring never holds a draft together with one that is a whole cycle before it.
HOST_DEVICE bool wraps_around(const PageMap& map, int64_t prefix, int draft) {
  return map.ring.cycle.value != 0 &&
         prefix + draft - greater<int64_t>(prefix, map.ring.kept) >= map.ring.cycle.value;
}

HOST_DEVICE Move accepted_move(const Problem& problem, int sequence, int entry) {
  const int draft = problem.accepted.at(sequence, entry);
  const int64_t prefix = problem.prefix_lens[sequence];
  if (draft == -1 || draft == entry) return {};
  if (draft < 0 || prefix < 0 || wraps_around(problem.page_map, prefix, draft)) return {{}, {}, true};
  return move_between(problem.page_map, sequence, prefix + draft, prefix + entry);
}

HOST_DEVICE bool is_in_order(const int32_t* chosen, int entry) {
  const int token = chosen[entry], earlier = chosen[greater(entry - 1, 0)];
  return token < 0 || entry == 0 || (0 <= earlier && earlier < token);
}

HOST_DEVICE Move chosen_move(const PageMap& map, int sequence, const int32_t* chosen, int entry) {
  const int token = chosen[entry];
  if (token < -1 || !is_in_order(chosen, entry)) return {{}, {}, true};
  return token > entry ? move_between(map, sequence, token, entry) : Move{};
}

// These say what is wrong with a bad move.

HOST_DEVICE void report_pages(const Problem& problem, int sequence, int64_t source, int64_t destination) {
  if (problem.page_map.of_token(sequence, source, problem.alarm).exists())
    problem.page_map.of_token(sequence, destination, problem.alarm);
}

HOST_DEVICE void report_accepted(const Problem& problem, int sequence, int entry) {
  const PageMap& map = problem.page_map;
  const int draft = problem.accepted.at(sequence, entry), start = map.start_of(sequence);
  const int64_t prefix = problem.prefix_lens[sequence];
  if (draft >= 0 && prefix < 0) return problem.alarm.raise(Demand::prefix_lens, sequence, prefix);
  if (draft < 0 || wraps_around(map, prefix, draft))
    return problem.alarm.raise(Demand::accepted, sequence, draft);
  if (map.has_room(sequence, start, prefix + entry + 1, problem.alarm, Demand::prefix_lens, prefix) &&
      map.has_room(sequence, start, prefix + draft + 1, problem.alarm, Demand::accepted, draft))
    report_pages(problem, sequence, prefix + draft, prefix + entry);
}

HOST_DEVICE void report_chosen(const Problem& problem, int sequence, const int32_t* chosen, int entry) {
  const PageMap& map = problem.page_map;
  const int token = chosen[entry];
  if (token < 0) return problem.alarm.raise(Demand::chosen, sequence, token);
  if (!is_in_order(chosen, entry)) return problem.alarm.raise(Demand::chosen_order, sequence, token);
  if (map.has_room(sequence, map.start_of(sequence), int64_t{token} + 1, problem.alarm, Demand::chosen,
                   token))
    report_pages(problem, sequence, token, entry);
}

}  // namespace attngen::move_kv
