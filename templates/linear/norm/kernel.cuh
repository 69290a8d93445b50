// The gated norm, in one pass. A thread writes only elements that it has read, so out may be x or gate.
#pragma once

#include "linear/bundles.cuh"
#include "linear/norm/problem.h"

namespace attngen::linear::norm {

// The whole block calls this. The order of the terms depends on the team's size alone.
DEVICE float team_sum(float sum, int team) {
  __shared__ float sum_of_warp[kMostThreads / kWarpLanes];
  NO_UNROLL
  for (int distance = 1; distance < lesser(team, kWarpLanes); distance *= 2)
    sum += __shfl_xor_sync(ptx::kAllLanes, sum, distance);
  if (team <= kWarpLanes) return sum;
  if (ptx::lane() == 0) sum_of_warp[threadIdx.x / kWarpLanes] = sum;
  __syncthreads();
  sum = ptx::lane() < team / kWarpLanes ? sum_of_warp[ptx::lane()] : 0;
  return ptx::reduce_lanes<kWarpLanes>(sum, [](float a, float b) { return a + b; });
}

DEVICE void multiply(Bundle& bundle, const Bundle& factors) {
  UNROLL
  for (int i = 0; i < kBundle; ++i) bundle.values[i] *= factors.values[i];
}

DEVICE Bundle activated(Bundle gates, bool uses_sigmoid) {
  UNROLL
  for (float& gate : gates.values) gate = logistic(gate) * (uses_sigmoid ? 1 : gate);
  return gates;
}

DEVICE float sum_of_squares(const Bundle& bundle, float sum) {
  UNROLL
  for (const float value : bundle.values) sum = fmaf(value, value, sum);
  return sum;
}

DEVICE void normalise(const Problem& problem) {
  const int team = problem.team.quotient(threadIdx.x), member = threadIdx.x - team * problem.team.value;
  const int group = blockIdx.x * problem.teams_of_block + team;
  const int row = problem.groups_of_row.quotient(group), plane = problem.inner_rows.quotient(row);
  const int outer = problem.middle_rows.quotient(plane), middle = plane - outer * problem.middle_rows.value;
  const int inner = row - plane * problem.inner_rows.value;
  const int channel = (group - row * problem.groups_of_row.value) * problem.group_size + member * kBundle;

  // The thread's bundles lie `apart` channels apart, and `left` of the group's lie at or after its first.
  const int apart = problem.team.value * kBundle;
  const int left = group < problem.groups ? problem.group_size - member * kBundle : 0;

  Fetched inputs[kHeld], gates[kHeld];
  const char* x = problem.x.address(outer, middle, inner, channel);
  const char* gate = problem.gate.address(outer, middle, inner, channel);
  UNROLL
  for (int held = 0; held < kHeld; ++held) {
    const int place = held * apart;
    if (place >= left) break;
    const unsigned present = leading_elements(left - place);
    inputs[held].fetch(problem.x, x + place * problem.x.step, present);
    if (problem.gate.data) gates[held].fetch(problem.gate, gate + place * problem.gate.step, present);
  }

  // The gate and the norm's factor commute, so the two orders differ only in what is squared.
  Bundle gated[kHeld];
  float sum = 0;
  UNROLL
  for (int held = 0; held < kHeld; ++held) {
    gated[held] = inputs[held].converted(problem.x);
    if (!problem.gates_first) sum = sum_of_squares(gated[held], sum);
    if (problem.gate.data)
      multiply(gated[held], activated(gates[held].converted(problem.gate), problem.uses_sigmoid));
    if (problem.gates_first) sum = sum_of_squares(gated[held], sum);
  }
  const float square = fmaf(team_sum(sum, problem.team.value), problem.inverse_size, problem.eps);
  const Bundle factors = Bundle::all(ptx::reciprocal(ptx::square_root(square)));

  char* out = problem.out.address(outer, middle, inner, channel);
  UNROLL
  for (int held = 0; held < kHeld; ++held) {
    const int place = held * apart;
    if (place >= left) break;
    const unsigned present = leading_elements(left - place);
    multiply(gated[held], factors);
    if (problem.weight.data)
      multiply(gated[held], load_bundle(problem.weight, problem.weight.address(channel + place), present));
    gated[held].store(problem.out, out + place * problem.out.step, present);
  }
}

DEVICE Problem assumed_uniform(Problem problem, Real dtype) {
  problem.x.assume_packed_as(dtype, 3);
  problem.gate.assume_packed_as(dtype, 3);
  problem.out.assume_packed_as(dtype, 3);
  problem.weight.is_packed = true;
  return problem;
}

// Tests of formats would take more time than memory does, so the usual ones have code of their own.
DEVICE void run(const Problem& problem) {
  if (problem.is_uniform && problem.x.dtype == Real::bf16)
    return normalise(assumed_uniform(problem, Real::bf16));
  if (problem.is_uniform && problem.x.dtype == Real::fp16)
    return normalise(assumed_uniform(problem, Real::fp16));
  normalise(problem);
}

}  // namespace attngen::linear::norm
