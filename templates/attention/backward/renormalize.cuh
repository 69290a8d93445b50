// The third launch, which ends at once unless some rows are coarse: their float32 LSE is too large to tell
// the sum of their weights, as when a bias of -1e9 hides all their keys. Those get their largest score, and
// the logarithm of the sum under it, from one more pass over their keys.
#pragma once

#include "attention/backward/prepare.cuh"
#include "attention/backward/square.cuh"

namespace attngen::backward {

template <class Kernel>
struct RenormalizeConfig : square::Config {
  static constexpr Dtype kDtype = Kernel::kDtype;
  static constexpr bool kNeedsDs = false;
  static constexpr Option kSoftcapping = Kernel::kSoftcapping, kAlibi = Kernel::kAlibi,
                          kDropout = Option::off, kBias = Kernel::kBias,
                          kDistanceBias = Kernel::kDistanceBias, kKeyRanges = Kernel::kKeyRanges,
                          kCustomMask = Kernel::kCustomMask;
};

// Of a lane's two rows. The sums are over its own columns.
struct RowTotals {
  RowTotal rows[2] = {{ATTNGEN_MINUS_INFINITY, 0}, {ATTNGEN_MINUS_INFINITY, 0}};
  float unit = 1;  // of the maxima, in nats

  DEVICE void add(const square::Fragment& scores) {
    const float to_log2 = unit * kLog2E;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float max = rows[half].max;
      UNROLL
      for (int slot = 0; slot < kSquare / 4; ++slot) max = fmaxf(max, scores[fragment::element(half, slot)]);
      max = ptx::quad_max(max);
      float sum = rows[half].sum * rescale_factor(rows[half].max, max, to_log2);
      UNROLL
      for (int slot = 0; slot < kSquare / 4; ++slot)
        sum += ptx::exp2((scores[fragment::element(half, slot)] - max) * to_log2);
      rows[half] = {max, max == ATTNGEN_MINUS_INFINITY ? 0.f : sum};
    }
  }
};

template <class Config>
DEVICE RowTotals total_rows(const Problem& problem, const Item& item) {
  static_assert(sizeof(square::Slabs) <= kRenormalizeSharedBytes);
  auto& slabs = ptx::shared_storage<square::Slabs[1]>();
  RowTotals totals;
  NO_UNROLL
  for (int key = item.begin; key < item.end; key += kSquare) {
    Step step = square::step_of(item, key);
    if (!is_shown<Config>(problem.forward, item, step)) continue;
    square::Fragment scores[1];
    square::multiply<Config::kDtype>(scores, slabs, problem, item, key);
    totals.unit =
        ScoreGradients<Config>({problem.forward, item, square::first_row(), step}).make_scores(scores[0]);
    totals.add(scores[0]);
  }
  return totals;
}

// The LSE may also count other keys than the call's, as after a merge. So the sum that was found replaces it
// only if the two agree, as far as the LSE can tell.
DEVICE void write_coarse_row(const Params& params, const Item& item, int row, float lse, RowTotal total,
                             float unit) {
  const auto statistic = [&](Statistic which) -> float& { return statistic_of(params, item, row, which); };
  if (total.max == ATTNGEN_MINUS_INFINITY) {
    statistic(Statistic::lse) = -ATTNGEN_MINUS_INFINITY, statistic(Statistic::delta) = 0;
    return;
  }
  const attention::Problem& forward = params.problem.forward;
  const float sink = forward.token_sinks.data
                         ? float_at(forward.token_sinks, item.sequence.index,
                                    item.sequence.q_first + item.first + row, item.first_head)
                         : forward.sinks.at_or(0, item.first_head, ATTNGEN_MINUS_INFINITY);
  const float found = ptx::log2(total.sum + ptx::exp2(fmaf(-total.max, unit, sink) * kLog2E));
  const float given = fmaf(-total.max, unit, lse) * kLog2E;
  const bool has_overflowed = lse == -FLT_MAX;
  statistic(Statistic::lse) = has_overflowed || fabsf(found - given) <= fabsf(lse) * 0x1p-20f ? found : given;
  statistic(Statistic::maximum) = total.max;
}

template <class Config>
DEVICE void renormalize_rows(const Params& params, const Item& item) {
  const attention::Problem& forward = params.problem.forward;
  const auto row_of = [](int half) { return square::first_row() + fragment::row(ptx::lane(), half); };
  float lses[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int token = item.sequence.q_first + item.first + row_of(half);
    lses[half] =
        row_of(half) < item.count ? float_at(forward.lse, item.sequence.index, token, item.first_head) : 0;
  }
  if (!__syncthreads_or(is_coarse(forward, lses[0]) || is_coarse(forward, lses[1]))) return;
  const RowTotals totals = total_rows<Config>(params.problem, item);
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = {totals.rows[half].max, ptx::quad_sum(totals.rows[half].sum)};
    if (ptx::lane() % 4 == 0 && is_coarse(forward, lses[half]))
      write_coarse_row(params, item, row_of(half), lses[half], total, totals.unit);
  }
}

DEVICE void tell_items(const Tiling& tiling, int batch) {
  NO_UNROLL
  for (int index = blockIdx.x * kSquareThreads + threadIdx.x;
       index < tiling.offsets[batch] * tiling.order.lanes; index += gridDim.x * kSquareThreads)
    tiling.items[index].has_coarse_rows = true;
}

template <class Kernel>
DEVICE void renormalize(const Params& params) {
  ptx::follow_previous_kernel();
  const Schedule& schedule = params.schedule;
  if (!schedule.summary->has_coarse_rows) return;
  const int batch = params.problem.forward.batch, heads = params.problem.forward.heads;
  tell_items(schedule.keys, batch);
  if constexpr (!Kernel::kIsFused) tell_items(schedule.queries, batch);

  constexpr int kSquares = Kernel::Spec::held / kSquare;  // in a tile of queries
  static_assert(Kernel::Spec::held % kSquare == 0);
  const int32_t* offsets = schedule.queries.offsets;
  NO_UNROLL
  for (int index = blockIdx.x; index < offsets[batch] * kSquares * heads; index += gridDim.x) {
    const int request = likely_owner(offsets, batch, index / heads / kSquares);
    const int within = index / heads - offsets[request] * kSquares;
    if (within * kSquare < schedule.requests[request].sequence.q_len)
      renormalize_rows<RenormalizeConfig<Kernel>>(params,
                                                  square::item_of(params, request, index % heads, within));
  }
}

}  // namespace attngen::backward
