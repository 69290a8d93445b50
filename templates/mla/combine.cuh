// Joins the parts of the requests that several teams shared.
#pragma once

#include "mla/rows.cuh"
#include "mla/schedule.cuh"

namespace attngen::mla {

// Four channels of one row, in the order of the teams.
template <class Config>
DEVICE void combine_row(const Params& params, const Sharers& sharers, const Query& query, int row, int channel) {
  constexpr int kLoadsAtOnce = 5;
  RowTotal total{ATTNGEN_MINUS_INFINITY, 0};
  float4 sum{};
  NO_UNROLL
  for (int first = sharers.first; first <= sharers.last; first += kLoadsAtOnce) {
    PartTotal totals[kLoadsAtOnce];
    float4 sums[kLoadsAtOnce];
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int team = first + i;
      if (team > sharers.last) break;
      const int64_t index = params.partial_row(slot_of(team, team == sharers.first), row);
      totals[i] = params.totals[index];
      sums[i] = __ldcg(reinterpret_cast<const float4*>(params.sums + index * Config::kLatentDim + channel));
    }
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (first + i > sharers.last) break;
      const float top = fmaxf(total.top, totals[i].top);
      const float ours = attention::rebase(total.top, top), theirs = attention::rebase(totals[i].top, top);
      const auto mix = [&](float a, float b) { return a * ours + b * (theirs * totals[i].factor); };
      total = {top, total.sum * ours + totals[i].sum * theirs};
      sum = {mix(sum.x, sums[i].x), mix(sum.y, sums[i].y), mix(sum.z, sums[i].z), mix(sum.w, sums[i].w)};
    }
  }
  const float factor = normalize<Config>(params.problem, query, total, channel == 0);
  *reinterpret_cast<uint2*>(query.in(params.problem.out) + 2 * channel) = {
      ptx::pack<Config::kDtype>(sum.x * factor, sum.y * factor),
      ptx::pack<Config::kDtype>(sum.z * factor, sum.w * factor)};
}

// There are `combiners` blocks for each request or, if the teams are fewer, for the end of each stretch.
template <class Config>
DEVICE void combine(const Params& params) {
  constexpr int kRowThreads = kCombineThreads / kCombineRows;
  const Schedule& schedule = params.schedule;
  const int candidate = blockIdx.x / params.combiners, stretch = schedule.stretch();
  const bool by_team = schedule.teams < schedule.requests;
  const int request = by_team ? requests_before(schedule, (candidate + 1) * stretch) : candidate;
  const Sharers sharers = request < schedule.requests ? schedule.sharers(request, stretch) : Sharers{};
  const int channel = threadIdx.x % kRowThreads * 4;

  ptx::wait_for_previous_kernel();
  if (!sharers.are_several() || (by_team && sharers.first != candidate) || channel >= Config::kLatentDim) return;
  NO_UNROLL
  for (int row = blockIdx.x % params.combiners * kCombineRows + threadIdx.x / kRowThreads;
       row < params.problem.most_rows(); row += params.combiners * kCombineRows) {
    const Query query = params.problem.query(request, row);
    if (query.exists()) combine_row<Config>(params, sharers, query, row, channel);
  }
}

}  // namespace attngen::mla
