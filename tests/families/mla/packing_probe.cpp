// How latent attention packs the requests that share a prefix, for tests on the host.
#include <algorithm>
#include <vector>

#include "mla/shared/packing.h"

using namespace attngen;
using namespace attngen::mla;

namespace {

// What the two kernels do, a request at a time.
void make_packs(const PackingParams& params) {
  const Problem& problem = params.problem;
  std::vector<int> members(problem.requests), first_packs(members), first_starts(members);
  std::vector<Membership> places(problem.requests);
  for (int request = 0; request < problem.requests; ++request) {
    const int steps = claimed_steps(problem, request);
    int leader = 0;
    while (leader < request && !may_lead(problem, leader, request)) ++leader;
    const bool agrees = steps > 0 && has_pages_of(problem, leader, request, steps, 0, 1);
    params.leaders[request] = agrees ? leader : -1;
    if (agrees) places[request] = {steps, members[leader]++};
  }
  int start = params.starts[0] = 0, &packs = *problem.packs.count = 0;
  for (int request = 0; request < problem.requests; ++request) {
    if (params.leaders[request] >= 0) places[request].members = members[params.leaders[request]];
    params.starts[request + 1] = start +=
        own_cost(problem, request, places[request].packed_steps(problem.packs));
  }
  for (int request = 0; request < problem.requests; ++request) {
    const int led = packs_for(members[request], problem.packs);
    first_packs[request] = packs, first_starts[request] = start;
    packs += led, start += led * pack_cost(places[request].steps);
  }
  for (int request = 0; request < problem.requests; ++request) {
    const int leader = greater(params.leaders[request], 0);
    write_membership(params, request, places[request], first_packs[leader], first_starts[leader]);
  }
}

}  // namespace

// For one head and 1000 pages of 128 keys. `written` gets a row for each request in each segment: the
// request, its unit, the owner of the keys, the first step, the end step, and the slot. `read` gets the
// request and the slot of each part that the combine kernel reads. Both end with -1. Returns the number of
// slots.
extern "C" int list_parts(const int32_t* kv_lens, const int32_t* claims, const int32_t* table, int width,
                          int requests, int tokens, int teams, int32_t (*written)[6], int32_t (*read)[2]) {
  constexpr int kTileRows = 8, kStale = 1 << 28;
  Problem problem{};
  problem.requests = requests;
  problem.heads = Divisor::of(1);
  problem.tokens = Divisor::of(tokens);
  problem.causal = true;
  problem.kv_lens = kv_lens;
  problem.claims = {claims, 2};
  problem.page_table = {table, width};
  problem.pools[0].page_size = Divisor::of(128);
  problem.pools[0].pages = 1000;
  problem.pools[0].room = 128 * width;
  Packs& packs = problem.packs = Packs::of(requests, tokens, kTileRows);
  std::vector<int32_t> starts(requests + packs.most + 1, kStale), members(packs.most * packs.size, kStale),
      leaders(requests);
  std::vector<Share> shares(requests);
  int32_t count;
  packs.count = &count, packs.members = members.data(), packs.shares = shares.data();
  make_packs({problem, leaders.data(), starts.data()});

  const Schedule schedule{starts.data(), 0, requests + count, teams, /*deals=*/false};
  for (int unit = 0; unit < schedule.requests; ++unit)
    if (count > packs.most || !schedule.has_valid_span(unit)) return -1;
  const auto units_before = [&](int at) {
    return int(std::count_if(&starts[1], &starts[1] + schedule.requests, [&](int end) { return end <= at; }));
  };
  for (int team = 0; team < teams; ++team) {
    const BlockWork work = BlockWork::of_line(schedule, team, 0, kTileRows, units_before);
    for (int unit = work.first_unit; unit < work.end_unit; ++unit) {
      const Segment segment = work.segment(problem, schedule, unit);
      for (int row = 0; row < kTileRows; ++row) {
        const Query query = problem.unit_query(unit, row);
        if (!query.exists() || query.token > 0) continue;
        const int part[] = {query.outer,   unit,        segment.request,
                            segment.begin, segment.end, segment.slot + row / tokens};
        std::copy_n(part, 6, *written++);
      }
    }
  }
  for (int request = 0; request < requests; ++request) {
    const PartSlots slots = PartSlots::with_packs(problem, schedule, request);
    for (int part = 0; slots.count() > 1 && part < slots.count(); ++part, ++read)
      (*read)[0] = request, (*read)[1] = slots[part];
  }
  **written = **read = -1;
  return continuing_slot(problem, teams);
}
