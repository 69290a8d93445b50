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

  HOST_DEVICE int count() const { return last - first + 1; }
};

struct Schedule {
  const int32_t* starts;  // [requests + 1]; null where every request has the same cost
  int cost;
  int requests, teams;
  bool deals;          // in place of the line: whole requests go round the teams
  int part_steps = 0;  // if not 0, the line holds steps alone, and each request is cut into parts of so many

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
    if (part_steps) return part_steps;
    const int total = start(requests), each = start(1);
    const int even = greater((total - 1) / teams + 1, kShortestStretch);
    const int64_t whole = int64_t{each} * ceil_div(requests, teams);
    return int64_t{each} * requests == total && whole <= even + kSplitCost ? greater(int(whole), 1) : even;
  }

  HOST_DEVICE int first_step_at(int request) const {
    return lesser(start(request) + (part_steps ? 0 : kRequestCost), start(request + 1) - 1);
  }

  HOST_DEVICE SplitTeams split_teams(int request, int stretch) const {
    const int at = first_step_at(request);
    return {at, greater(at / stretch, 0), lesser((start(request + 1) - 1) / stretch, teams - 1)};
  }
};

// One block's part of one unit.
struct Segment {
  int request;  // whose keys they are
  KeyCounts keys;
  int begin, end;  // steps; at least one, even if it has no key
  int slot;        // for the partial result, or -1 if this is the whole request
};

// A team holds parts of at most two split requests: one that it continues, and one that it opens.
HOST_DEVICE constexpr int slot_of(int team, bool opens) { return 2 * team + opens; }

// With packs, a whole unit may be a part too. So each has a slot for the part that opens it, and each team
// one for the part that it continues. A pack takes as many neighbouring slots as it may have members.
HOST_DEVICE int opening_slot(const Problem& problem, int unit) {
  return problem.is_pack(unit) ? problem.requests + (unit - problem.requests) * problem.packs.size : unit;
}
HOST_DEVICE int continuing_slot(const Problem& problem, int team) {
  return problem.requests + (problem.packs.most + team) * problem.packs.size;
}

// The slots of a request's parts in one unit.
struct UnitSlots {
  int count, opening, continuing, stride;

  HOST_DEVICE int operator[](int part) const { return part ? continuing + part * stride : opening; }
};

// All the parts of a request: its own, and then its pack's.
struct PartSlots {
  UnitSlots own, packed;

  HOST_DEVICE static PartSlots of_split(const SplitTeams& teams) {
    return {{teams.count(), slot_of(teams.first, true), slot_of(teams.first, false), slot_of(1, false)}, {}};
  }

  HOST_DEVICE static PartSlots with_packs(const Problem& problem, const Schedule& schedule, int request) {
    const int stretch = schedule.stretch(), size = problem.packs.size;
    const auto slots = [&](int unit, int index) {
      const SplitTeams teams = schedule.split_teams(unit, stretch);
      return UnitSlots{teams.count(), opening_slot(problem, unit) + index,
                       continuing_slot(problem, teams.first) + index, size};
    };
    const Share share = problem.packs.shares[request];
    return {slots(request, 0),
            share.steps ? slots(problem.requests + share.member / size, share.member % size) : UnitSlots{}};
  }

  HOST_DEVICE int count() const { return own.count + packed.count; }
  HOST_DEVICE int operator[](int part) const {
    return !kKnowsPacks || part < own.count ? own[part] : packed[part - own.count];
  }
};

// One block's tile of rows, and its units.
struct BlockWork {
  int team, first_row, rows;
  int first_unit, end_unit, unit_step;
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

  // The first unit from this one on that has queries in the block's tile.
  HOST_DEVICE int seek(const Problem& problem, int unit) const {
    NO_UNROLL
    while (unit < end_unit && !problem.has_row(unit, first_row)) unit += unit_step;
    return unit;
  }

  // The last part runs to the request's true end, so a schedule for other lengths loses no key.
  HOST_DEVICE Segment segment(const Problem& problem, const Schedule& schedule, int unit) const {
    const int request = problem.owner(unit);
    const KeyCounts keys = problem.key_counts(request);
    const int visible = problem.visible_keys(problem.query(request, first_row + rows - 1), keys);
    Segment segment{request, keys, 0, ceil_div(visible, kStepKeys), -1};
    const int packed_steps = problem.has_packs() ? problem.packs.shares[request].steps : 0;
    if (problem.is_pack(unit)) {
      segment.end = packed_steps;
    } else {
      segment.begin = packed_steps;
    }
    if (stretch > 0) {
      const int at = schedule.first_step_at(unit), from = team * stretch - at, to = from + stretch;
      const bool opens = from <= 0, closes = schedule.start(unit + 1) - at <= to;
      if (!closes) segment.end = lesser(segment.end, segment.begin + to);
      if (!opens) segment.begin += lesser(from, kMostCountedKeys / kStepKeys);
      if (!opens || !closes || packed_steps) {
        segment.slot = !problem.has_packs() ? slot_of(team, opens)
                       : opens              ? opening_slot(problem, unit)
                                            : continuing_slot(problem, team);
      }
    }
    segment.end = greater(segment.end, segment.begin + 1);
    return segment;
  }
};

}  // namespace attngen::mla
