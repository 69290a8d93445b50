// Which block attends which keys, in the way of Stream-K. The requests' steps lie end to end on a line, and
// each team of blocks takes an equal stretch of it, so a request that crosses stretches is split. A team has
// a block for each tile of a request's rows, so its blocks find one another's keys in L2.
#pragma once

#include "mla/problem.h"

namespace attngen::mla {

// Lengths on the line, in steps.
constexpr int kRequestCost = 4;  // loading the queries and writing the result
constexpr int kSplitCost = 8;    // writing partial results and combining them
constexpr int kShortestStretch = 2;
constexpr int kMostCountedKeys = 1 << 24, kLongestLine = 1 << 30;

HOST_DEVICE constexpr int cost_of(int keys) {
  return ceil_div(clamp(keys, 0, kMostCountedKeys), kStepKeys) + kRequestCost;
}

// The teams that share a request's steps, which are the end of its span.
struct SplitTeams {
  int first_step_at, first, last;

  HOST_DEVICE bool are_several() const { return first < last; }
};

struct Schedule {
  const int32_t* starts;  // [requests + 1]; null where every request has the same cost
  int cost;
  int requests, teams;
  bool deals;  // in place of the line: whole requests go round the teams

  HOST_DEVICE int start(int request) const { return starts ? starts[request] : request * cost; }

  // `starts` may hold anything. Unless this holds for every request, they are dealt, and nothing below
  // applies.
  HOST_DEVICE bool has_valid_span(int request) const {
    const int64_t from = start(request), to = start(request + 1);
    return (request > 0 || from == 0) && kRequestCost <= to - from &&
           to - from <= cost_of(kMostCountedKeys) && to <= kLongestLine;
  }

  // Equal requests stay whole where splitting them would gain less than it costs.
  HOST_DEVICE int stretch() const {
    const int total = start(requests), each = start(1);
    const int even = greater((total - 1) / teams + 1, kShortestStretch);
    const int64_t whole = int64_t{each} * ceil_div(requests, teams);
    return int64_t{each} * requests == total && whole <= even + kSplitCost ? greater(int(whole), 1) : even;
  }

  HOST_DEVICE int first_step_at(int request) const {
    return lesser(start(request) + kRequestCost, start(request + 1) - 1);
  }

  HOST_DEVICE SplitTeams split_teams(int request, int stretch) const {
    const int at = first_step_at(request);
    return {at, greater(at / stretch, 0), lesser((start(request + 1) - 1) / stretch, teams - 1)};
  }
};

// One block's part of one request.
struct Segment {
  KeyCounts keys;
  int begin, end;  // steps; at least one, even if it has no key
  int slot;        // for the partial result, or -1 if this is the whole request
};

// A team holds parts of at most two split requests: one that it continues, and one that it opens.
HOST_DEVICE constexpr int slot_of(int team, bool opens) { return 2 * team + opens; }

// One block's tile of rows, and its requests.
struct BlockWork {
  int team, first_row, rows;
  int first_request, end_request, request_step;
  int stretch;  // 0 if the requests are dealt

  HOST_DEVICE static BlockWork dealt(const Schedule& schedule, int team, int first_row, int rows) {
    return {team, first_row, rows, team, schedule.requests, schedule.teams, 0};
  }

  // `requests_before(at)` counts the requests that end at or before that place on the line.
  template <class Count>
  HOST_DEVICE static BlockWork of_line(const Schedule& schedule, int team, int first_row, int rows,
                                       Count requests_before) {
    const int stretch = schedule.stretch(), end = (team + 1) * stretch;
    const int first = requests_before(team * stretch), crossing = requests_before(end);
    const bool opens = crossing < schedule.requests && schedule.first_step_at(crossing) < end;
    return {team, first_row, rows, first, crossing + opens, 1, stretch};
  }

  // The first request from this one on that has queries in the block's tile.
  HOST_DEVICE int seek(const Problem& problem, int request) const {
    NO_UNROLL
    while (request < end_request && !problem.has_row(request, first_row)) request += request_step;
    return request;
  }

  // The last part runs to the request's true end, so a schedule for other lengths loses no key.
  HOST_DEVICE Segment segment(const Problem& problem, const Schedule& schedule, int request) const {
    const KeyCounts keys = problem.key_counts(request);
    const int visible = problem.visible_keys(problem.query(request, first_row + rows - 1), keys);
    Segment segment{keys, 0, ceil_div(visible, kStepKeys), -1};
    if (stretch > 0) {
      const int at = schedule.first_step_at(request), from = team * stretch - at, to = from + stretch;
      const bool opens = from <= 0, closes = schedule.start(request + 1) - at <= to;
      if (!opens) segment.begin = lesser(from, kMostCountedKeys / kStepKeys);
      if (!closes) segment.end = lesser(segment.end, to);
      if (!opens || !closes) segment.slot = slot_of(team, opens);
    }
    segment.end = greater(segment.end, segment.begin + 1);
    return segment;
  }
};

}  // namespace attngen::mla
