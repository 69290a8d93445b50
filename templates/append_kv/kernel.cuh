// Rotates Q and K, quantises K and V, and writes the cache. Warps never wait for one another.
#pragma once

#include "append_kv/group.cuh"
#include "append_kv/rotation.cuh"
#include "append_kv/tokens.cuh"

namespace attngen::append_kv {

template <Dtype kDtype>
DEVICE void run(const Problem& problem) {
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const int row = problem.warps_per_token.quotient(warp);
  if (row >= problem.rows) return;
  const int outer = problem.tokens.quotient(row), inner = problem.tokens.remainder(row);
  const int first_group = problem.warps_per_token.remainder(warp) * problem.groups_per_warp;
  const int end_group = lesser(first_group + problem.groups_per_warp, problem.groups);

  // The first loads are in flight while the token's sequence, slot and angles are looked up.
  Group<kDtype> group;
  group.load(problem, outer, inner, first_group);
  const Token token = find_token(problem, outer, inner);
  if (!token.is_real) return;
  const Slot slot = problem.transfer_of(end_group - 1).is_cached ? find_slot(problem, token) : Slot{};
  Rotation<kDtype> rotation;  // Q and K come first, and have one head size
  if (group.transfer().rotates) rotation.load(problem.rope, token, group.chunk_index());

  NO_UNROLL
  for (int index = first_group;;) {
    const Slot destination = group.transfer().is_cached ? slot : Slot{outer, inner};
    if (!destination.exists()) return;
    if (group.transfer().rotates) rotation.apply(problem.rope, group.chunks);
    group.store(destination, token.sequence);
    if (++index == end_group) return;
    group.load(problem, outer, inner, index);
  }
}

}  // namespace attngen::append_kv
