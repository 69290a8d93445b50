// Joins the parts of the requests that several teams or a pack shared, in a fixed order:
//   weight_i = 2^(max_i - max),   sum = sum of weight_i sum_i,   O = sum of weight_i factor_i O_i
#pragma once

#include "mla/epilogue.cuh"
#include "mla/schedule.cuh"

namespace attngen::mla {

// Four channels of one row. The whole warp calls this, and each lane finds one part's place and weight for
// all.
template <class Config, int kPartsAtOnce>
DEVICE void combine_row(const Params& params, const PartSlots& slots, const Query& query, int row,
                        int channel) {
  const bool has_channel = channel < Config::kLatentDim;
  RowTotal total{ATTNGEN_MINUS_INFINITY, 0};
  float max_score = ATTNGEN_MINUS_INFINITY;  // kept only while the maximum is infinite
  float4 output{};
  NO_UNROLL
  for (int first = 0; first < slots.count(); first += kPartsAtOnce) {
    const int own = first + ptx::lane() % kPartsAtOnce, own_index = params.partial_row(slots[own], row);
    PartTotal part{ATTNGEN_MINUS_INFINITY, 0, 0, ATTNGEN_MINUS_INFINITY};
    if (own < slots.count()) part = params.totals[own_index];
    float4 outputs[kPartsAtOnce] = {};
    UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      // Else registers would spill.
      constexpr bool kBorrowsIndex = kKnowsPacks || kHasV4Options || Config::kLatentDim == 256;
      const int index = kBorrowsIndex ? __shfl_sync(ptx::kAllLanes, own_index, i)
                                      : params.partial_row(slots[first + i], row);
      const float* start = params.sums + index * Config::kLatentDim + channel;
      if (first + i < slots.count() && has_channel) outputs[i] = *reinterpret_cast<const float4*>(start);
    }
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float max = fmaxf(total.max, ptx::reduce_lanes<kPartsAtOnce>(part.max, larger));
    float rescale = rescale_factor(total.max, max), weight = rescale_factor(part.max, max);
    if (isinf(max)) {  // scores that differ at all are then too far apart for the lower to count
      const float best = fmaxf(max_score, ptx::reduce_lanes<kPartsAtOnce>(part.max_score, larger));
      rescale = max_score == best;
      weight = part.max_score == best;
      max_score = best;
    }
    total = {max, total.sum * rescale + ptx::reduce_lanes<kPartsAtOnce>(
                                            part.sum * weight, [](float a, float b) { return a + b; })};
    output = {output.x * rescale, output.y * rescale, output.z * rescale, output.w * rescale};
    UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float w = __shfl_sync(ptx::kAllLanes, weight * part.factor, i);
      const float4& o = outputs[i];
      output = {output.x + o.x * w, output.y + o.y * w, output.z + o.z * w, output.w + o.w * w};
    }
  }
  const float factor = normalize<Config>(params.problem, query, total, channel == 0);
  if (!has_channel) return;
  const int pair = InverseRope::kMostFrequencies - (Config::kLatentDim - channel) / 2;
  if (params.problem.rotates_back() && pair >= 0) {
    const InverseRope& rope = params.problem.inverse_rope;
    const int64_t position = rope.position_of(query.outer, query.token);
    rope.angle(position, pair).undo(output.x, output.y);
    rope.angle(position, pair + 1).undo(output.z, output.w);
  }
  *reinterpret_cast<uint2*>(query.in(params.problem.out) + 2 * channel) = {
      pack_results<Config::kDtype>(output.x * factor, output.y * factor),
      pack_results<Config::kDtype>(output.z * factor, output.w * factor)};
}

// A request, and the parts of it that the block joins. There may be none.
struct Split {
  int request;
  PartSlots slots;
};

// There are `combiners` blocks for each request or, if the teams are fewer and there are no packs, for the
// end of each stretch.
DEVICE Split find_split(const Params& params) {
  const Schedule& schedule = params.schedule;
  const int candidate = blockIdx.x / params.combiners;
  if (params.problem.has_packs()) {
    if (!params.problem.has_row(candidate, 0)) return {};
    return {candidate, PartSlots::with_packs(params.problem, with_packs(params), candidate)};
  }
  if (!is_stream_k(schedule)) return {};
  const int stretch = schedule.stretch();
  const bool by_team = schedule.teams < schedule.requests;
  const int request = by_team ? requests_before(schedule, (candidate + 1) * stretch) : candidate;
  if (request >= schedule.requests || !params.problem.has_row(request, 0)) return {};
  const SplitTeams teams = schedule.split_teams(request, stretch);
  return by_team && teams.first != candidate ? Split{} : Split{request, PartSlots::of_split(teams)};
}

template <class Config, int kPartsAtOnce>
DEVICE void combine(const Params& params) {
  constexpr int kRowThreads = kCombineThreads / kCombineRows;
  const auto [request, slots] = find_split(params);
  const int channel = threadIdx.x % kRowThreads * 4;

  ptx::wait_for_previous_kernel();
  if (slots.count() < 2) return;
  NO_UNROLL
  for (int row = blockIdx.x % params.combiners * kCombineRows + threadIdx.x / kRowThreads;
       row < params.problem.most_rows(); row += params.combiners * kCombineRows) {
    const Query query = params.problem.query(request, row);
    if (query.exists()) combine_row<Config, kPartsAtOnce>(params, slots, query, row, channel);
  }
}

}  // namespace attngen::mla
