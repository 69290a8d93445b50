// Joins the parts of the requests that several teams shared.
#pragma once

#include "mla/rows.cuh"
#include "mla/schedule.cuh"

namespace attngen::mla {

// Over groups of kPartsAtOnce lanes.
template <int kPartsAtOnce, class Join>
DEVICE float over_parts(float x, Join join) {
  UNROLL
  for (int distance = 1; distance < kPartsAtOnce; distance *= 2) {
    x = join(x, __shfl_xor_sync(ptx::kAllLanes, x, distance));
  }
  return x;
}

// Four channels of one row. The whole warp calls this, and each lane weighs one part for the others.
template <class Config, int kPartsAtOnce>
DEVICE void combine_row(const Params& params, const Sharers& sharers, const Query& query, int row,
                        int channel) {
  const bool has_channel = channel < Config::kLatentDim;
  const auto index_of = [&](int team) {
    return params.partial_row(slot_of(team, team == sharers.first), row);
  };
  RowTotal total{ATTNGEN_MINUS_INFINITY, 0};
  float top_score = ATTNGEN_MINUS_INFINITY;  // kept only while the top is infinite
  float4 sum{};
  NO_UNROLL
  for (int first = sharers.first; first <= sharers.last; first += kPartsAtOnce) {
    const int team = first + ptx::lane() % kPartsAtOnce;
    PartTotal part{ATTNGEN_MINUS_INFINITY, 0, 0, ATTNGEN_MINUS_INFINITY};
    if (team <= sharers.last) part = params.totals[index_of(team)];
    float4 sums[kPartsAtOnce] = {};
    UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float* start = params.sums + index_of(first + i) * Config::kLatentDim + channel;
      if (first + i <= sharers.last && has_channel) sums[i] = *reinterpret_cast<const float4*>(start);
    }
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float top = fmaxf(total.max, over_parts<kPartsAtOnce>(part.max, larger));
    float shrink = rescale_factor(total.max, top), weight = rescale_factor(part.max, top);
    if (isinf(top)) {  // scores that differ at all are then too far apart for the lower to count
      const float best = fmaxf(top_score, over_parts<kPartsAtOnce>(part.top_score, larger));
      shrink = top_score == best;
      weight = part.top_score == best;
      top_score = best;
    }
    total = {top, total.sum * shrink +
                      over_parts<kPartsAtOnce>(part.sum * weight, [](float a, float b) { return a + b; })};
    sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
    UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float w = __shfl_sync(ptx::kAllLanes, weight * part.factor, i);
      sum = {sum.x + sums[i].x * w, sum.y + sums[i].y * w, sum.z + sums[i].z * w, sum.w + sums[i].w * w};
    }
  }
  const float factor = normalize<Config>(params.problem, query, total, channel == 0);
  if (!has_channel) return;
  *reinterpret_cast<uint2*>(query.in(params.problem.out) + 2 * channel) = {
      pack_results<Config::kDtype>(sum.x * factor, sum.y * factor),
      pack_results<Config::kDtype>(sum.z * factor, sum.w * factor)};
}

// A request, and the teams whose parts of it the block joins. There may be none.
struct Split {
  int request;
  Sharers sharers;
};

// There are `combiners` blocks for each request or, if the teams are fewer, for the end of each stretch.
DEVICE Split find_split(const Params& params) {
  const Schedule& schedule = params.schedule;
  if (!follows_line(schedule)) return {};
  const int candidate = blockIdx.x / params.combiners, stretch = schedule.stretch();
  const bool by_team = schedule.teams < schedule.requests;
  const int request = by_team ? requests_before(schedule, (candidate + 1) * stretch) : candidate;
  if (request >= schedule.requests || !params.problem.has_row(request, 0)) return {};
  const Sharers sharers = schedule.sharers(request, stretch);
  return by_team && sharers.first != candidate ? Split{} : Split{request, sharers};
}

template <class Config, int kPartsAtOnce>
DEVICE void combine(const Params& params) {
  constexpr int kRowThreads = kCombineThreads / kCombineRows;
  const auto [request, sharers] = find_split(params);
  const int channel = threadIdx.x % kRowThreads * 4;

  ptx::wait_for_previous_kernel();
  if (!sharers.are_several()) return;
  NO_UNROLL
  for (int row = blockIdx.x % params.combiners * kCombineRows + threadIdx.x / kRowThreads;
       row < params.problem.most_rows(); row += params.combiners * kCombineRows) {
    const Query query = params.problem.query(request, row);
    if (query.exists()) combine_row<Config, kPartsAtOnce>(params, sharers, query, row, channel);
  }
}

}  // namespace attngen::mla
