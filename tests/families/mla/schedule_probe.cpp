// How latent attention shares a batch among its teams, for tests on the host.
#include <algorithm>

#include "mla/key_cursor.h"
#include "mla/schedule.h"

using namespace attngen;
using namespace attngen::mla;

extern "C" int request_cost(int keys) { return cost_of(keys); }

// Writes a row for each segment: team, request, first step, end step, slot, and the first and last team whose
// parts the combine kernel reads. Returns their number.
extern "C" int list_segments(const int32_t* kv_lens, const int32_t* starts, int requests, int teams,
                             int32_t (*rows)[7]) {
  Problem problem{};
  problem.heads = problem.tokens = Divisor::of(1);
  problem.requests = requests;
  problem.kv_lens = kv_lens;
  problem.pools[0].room = 1 << 30;
  const Schedule schedule{starts, 0, requests, teams, /*deals=*/false};
  const auto requests_before = [&](int at) {
    return int(std::upper_bound(starts + 1, starts + 1 + requests, at) - starts - 1);
  };
  bool is_valid = true;
  for (int request = 0; request < requests; ++request) is_valid &= schedule.has_valid_span(request);
  int count = 0;
  for (int team = 0; team < teams; ++team) {
    const BlockWork work = is_valid ? BlockWork::of_line(schedule, team, 0, 64, requests_before)
                                    : BlockWork::dealt(schedule, team, 0, 64);
    for (int request = work.first_unit; request < work.end_unit; request += work.unit_step) {
      const Segment segment = work.segment(problem, schedule, request);
      const SplitTeams split_teams = is_valid ? schedule.split_teams(request, work.stretch) : SplitTeams{};
      const int row[] = {team,         request,           segment.begin,   segment.end,
                         segment.slot, split_teams.first, split_teams.last};
      std::copy_n(row, 7, rows[count++]);
    }
  }
  return count;
}

// Writes the tokens whose results the main loops store for a ragged request. Returns their number.
extern "C" int attended_tokens(const int32_t* offsets, int request, int total, int bound, int32_t* tokens) {
  Problem problem{};
  problem.heads = Divisor::of(1);
  problem.tokens = Divisor::of(bound);
  problem.cu_seqlens_q = offsets;
  problem.requests = request + 1;
  problem.ragged_tokens = total;
  int count = 0;
  for (int row = 0; row < 64 && problem.has_row(request, 0); ++row)
    if (const Query query = problem.query(request, row); query.exists()) tokens[count++] = query.token;
  return count;
}

// Finds a key of one query that lists `slots` in both of two pools, whose pages have 4 rows of 16 bytes and
// start at 4096 and 8192. Returns its address, or 0.
extern "C" intptr_t listed_key(const int32_t* slots, int listed, int32_t count, int32_t extra_count,
                               int pages, int key) {
  Problem problem{};
  problem.sparse = true;
  problem.tokens = Divisor::of(1);
  for (const int i : {0, 1}) {
    Pool& pool = problem.pools[i];
    pool.parts[kLatent] = {reinterpret_cast<char*>(4096 << i), 64, 16, 0};
    pool.page_size = Divisor::of(4);
    pool.pages = pages;
    pool.room = listed;
    pool.indices.data = reinterpret_cast<char*>(const_cast<int32_t*>(slots));
    pool.counts.data = reinterpret_cast<char*>(i ? &extra_count : &count);
  }
  KeyCursor cursor = KeyCursor::at(problem, 0, problem.key_counts(0), key / 128 * 128);
  if (key % 128 >= kStepKeys) cursor.advance(problem, 0, kStepKeys);
  const int row = key % kStepKeys;
  return intptr_t(cursor.address(problem, row, cursor.look_up(problem, row), kLatent));
}
