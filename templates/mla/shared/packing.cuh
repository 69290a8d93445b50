// The two launches that come before a call with shared prefixes.
#pragma once

#include "mla/schedule.cuh"
#include "mla/shared/packing.h"

namespace attngen::mla {

// A block tests one request's claim against the page table.
DEVICE void test_claim(const PackingParams& params) {
  __shared__ int leader;
  const Problem& problem = params.problem;
  const int request = blockIdx.x, steps = claimed_steps(problem, request);
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) leader = request;
  __syncthreads();
  NO_UNROLL
  for (int other = threadIdx.x; other < request; other += blockDim.x)
    if (may_lead(problem, other, request)) atomicMin(&leader, other);
  __syncthreads();
  const bool agrees =
      __syncthreads_and(steps > 0 && has_pages_of(problem, leader, request, steps, threadIdx.x, blockDim.x));
  if (threadIdx.x == 0) params.leaders[request] = agrees ? leader : -1;
}

struct BlockSums {
  int before, total;
};

// Over the threads before this one, and over all. The whole block calls this.
DEVICE BlockSums block_sums(int value) {
  __shared__ int warp_sums[32];
  const int in_warp = ptx::inclusive_sum(value), warp = threadIdx.x / 32;
  __syncthreads();  // an earlier call has read them
  if (ptx::lane() == 31) warp_sums[warp] = in_warp;
  __syncthreads();
  const int sum = ptx::lane() < int(blockDim.x / 32) ? warp_sums[ptx::lane()] : 0;
  return {__reduce_add_sync(ptx::kAllLanes, ptx::lane() < warp ? sum : 0) + in_warp - value,
          __reduce_add_sync(ptx::kAllLanes, sum)};
}

// Whether the caller's schedule keeps every request whole, so that its bits must not depend on the others.
// The whole block calls this.
DEVICE bool is_batch_invariant(const Problem& problem) {
  if (!problem.schedule) return false;
  const Schedule given{problem.schedule, 0, problem.requests, 1, /*deals=*/false};
  return !is_stream_k(given) || given.start(given.requests) == given.requests * kRequestCost;
}

// One block of whole warps, with a thread for each request. That thread also speaks for a group that it
// leads.
DEVICE void make_packs(const PackingParams& params) {
  __shared__ int members[shared::kMostRequests], first_packs[shared::kMostRequests],
      first_starts[shared::kMostRequests];
  const Problem& problem = params.problem;
  const int request = threadIdx.x;
  const bool exists = request < problem.requests;
  ptx::let_next_kernel_start();
  const bool is_invariant = is_batch_invariant(problem);
  const int steps = exists ? claimed_steps(problem, request) : 0;
  members[request] = 0;
  ptx::wait_for_previous_kernel();
  const int leader = exists && !is_invariant ? params.leaders[request] : -1;

  // The warps count in turn, so that ranks follow the requests' order, and a call repeats its bits.
  const unsigned peers = __match_any_sync(ptx::kAllLanes, leader);
  const int first_peer = __ffs(peers) - 1;
  int earlier = 0;
  NO_UNROLL
  for (int warp = 0; warp < int(blockDim.x / 32); ++warp) {
    __syncthreads();
    if (warp != request / 32 || leader < 0 || ptx::lane() != first_peer) continue;
    earlier = members[leader];
    members[leader] = earlier + __popc(peers);
  }
  __syncthreads();
  const int rank =
      __shfl_sync(ptx::kAllLanes, earlier, first_peer) + __popc(peers & ((1u << ptx::lane()) - 1));
  const Membership place = leader < 0 ? Membership{} : Membership{steps, rank, members[leader]};

  const int cost = !exists        ? 0
                   : is_invariant ? cost_of(0)
                                  : own_cost(problem, request, place.packed_steps(problem.packs));
  const int led_packs = packs_for(members[request], problem.packs);
  const BlockSums costs = block_sums(cost), packs = block_sums(led_packs);
  first_packs[request] = packs.before;
  first_starts[request] = costs.total + block_sums(led_packs * pack_cost(steps)).before;
  __syncthreads();
  if (!exists) return;
  if (request == 0) params.starts[0] = 0, *problem.packs.count = packs.total;
  params.starts[request + 1] = costs.before + cost;
  write_membership(params, request, place, first_packs[greater(leader, 0)], first_starts[greater(leader, 0)]);
}

}  // namespace attngen::mla
