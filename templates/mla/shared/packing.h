// Turns the claims of `shared_prefixes` into packs, and lays the requests and then the packs on the line.
#pragma once

#include "attention/shared/groups.h"
#include "mla/schedule.h"

namespace attngen::mla {

struct PackingParams {
  Problem problem;
  int32_t* leaders;  // [requests]: the first request of each one's group, or -1
  int32_t* starts;   // of the schedule
};

// The whole steps of a request's claim, if every query of the call's longest request would see them all, so
// that a pack needs no mask. Else 0.
HOST_DEVICE int claimed_steps(const Problem& problem, int request) {
  const auto claim = shared::Claim::of(problem.claims, request);
  const int keys = problem.key_counts(request).first;
  if (!claim.is_made(problem.requests) || !problem.has_row(request, 0)) return 0;
  const int steps = lesser(claim.keys, kMostCountedKeys) / kStepKeys;
  return steps * kStepKeys + problem.tokens.value - 1 <= keys ? steps : 0;
}

HOST_DEVICE bool may_lead(const Problem& problem, int leader, int request) {
  const auto a = shared::Claim::of(problem.claims, leader), b = shared::Claim::of(problem.claims, request);
  return claimed_steps(problem, leader) > 0 && a.group == b.group && a.keys == b.keys;
}

// Of every `stride`-th page from `first` on. A request with a bad page stays alone, where it is reported.
HOST_DEVICE bool has_pages_of(const Problem& problem, int leader, int request, int steps, int first,
                              int stride) {
  const int32_t *own = problem.entries(0, request), *leaders = problem.entries(0, leader);
  const int last = problem.pools[0].page_size.quotient(steps * kStepKeys - 1);
  bool agrees = true;
  for (int i = first; i <= last; i += stride)
    agrees &= (own[i] == leaders[i]) & problem.pools[0].has_page(own[i]);
  return agrees;
}

// One member that is left over stays alone.
HOST_DEVICE int packs_for(int members, const Packs& packs) { return (members + packs.size - 2) / packs.size; }

// Where a request stands among those whose pages agree with one leader's.
struct Membership {
  int steps, rank, members;  // all 0 for a request of no group

  HOST_DEVICE int packed_steps(const Packs& packs) const {
    return rank / packs.size < packs_for(members, packs) ? steps : 0;
  }
};

HOST_DEVICE constexpr int pack_cost(int steps) { return cost_of(steps * kStepKeys); }

HOST_DEVICE int own_cost(const Problem& problem, int request, int packed_steps) {
  return cost_of(problem.has_row(request, 0) ? problem.key_counts(request).first - packed_steps * kStepKeys
                                             : 0);
}

// A group's packs are neighbours: the first has number `first_pack`, and starts on the line at `first_start`.
HOST_DEVICE void write_membership(const PackingParams& params, int request, Membership place, int first_pack,
                                  int first_start) {
  const Packs& packs = params.problem.packs;
  const int steps = place.packed_steps(packs), member = first_pack * packs.size + place.rank;
  packs.shares[request] = {steps, member};
  if (steps == 0) return;
  packs.members[member] = request;
  if (place.rank % packs.size != 0) return;
  for (int i = place.members - place.rank; i < packs.size; ++i) packs.members[member + i] = -1;
  const int pack = place.rank / packs.size;
  params.starts[params.problem.requests + first_pack + pack + 1] =
      first_start + (pack + 1) * pack_cost(steps);
}

}  // namespace attngen::mla
