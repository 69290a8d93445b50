// The backward pass on mma.sync and cp.async. A block takes one item, and each warp 16 of its held rows. No
// two blocks add to one sum, so the scores are computed once for dK and dV, and again for dQ.
#pragma once

#include "attention/backward/copy.cuh"
#include "attention/backward/results.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/steps.cuh"
#include "device/products.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::backward::portable {

using Params = backward::Params;

template <class Config>
struct Storage {
  TilePair<Config, Config::kHeld> held;
  TilePair<Config, Config::kWidth> streamed[2];
  alignas(16) float statistics[2][kStatistics * Config::kWidth];
  Item item;
};

template <class Config, bool kIsKeys, class Pair>
DEVICE void copy_pair(const Problem& problem, const Item& item, const Pair& pair, int first, int count,
                      int query_head, bool with_v = true) {
  using Source = Side<kIsKeys>;
  const auto copy = [&](const auto& tile, const Rows& rows, int channels) {
    const char* start =
        rows.at(item.sequence.index, Source::token(item, first), Source::head(item, query_head));
    copy_tile<Config::kThreads>(tile, start, rows.token_stride, {0, count}, channels);
  };
  copy(pair.qk, Source::qk(problem), problem.forward.head_dim.qk);
  if (with_v) copy(pair.v, Source::v(problem), problem.forward.head_dim.v);
}

template <class Config>
DEVICE void copy_step(const Params& params, Storage<Config>& storage, const Step& step, int stage) {
  constexpr int kWidth = Config::kWidth;
  const Item& item = storage.item;
  copy_pair<Config, !Config::kHoldsKeys>(params.problem, item, storage.streamed[stage], step.first,
                                         item.end - step.first, step.head);
  if (Config::kHoldsKeys && threadIdx.x < kStatistics * kWidth / 4) {
    const int64_t place = int64_t{item.first_slot + step.first / kWidth} * params.problem.forward.heads;
    ptx::copy_async(ptx::shared_address(storage.statistics[stage] + 4 * threadIdx.x),
                    params.schedule.statistics + (place + step.head) * kStatistics * kWidth + 4 * threadIdx.x,
                    true);
  }
}

template <class Tile>
DEVICE warp::Operand<Tile> operand(const Tile& tile, int first_row = 0) {
  return {ptx::shared_address(&tile), first_row};
}

template <class Config>
DEVICE void sweep(const Params& params, Storage<Config>& storage) {
  constexpr Dtype kDtype = Config::kDtype;
  constexpr int kWidth = Config::kWidth;
  const Item& item = storage.item;
  const int first_row = threadIdx.x / 32 * 16;
  copy_pair<Config, Config::kHoldsKeys>(params.problem, item, storage.held, item.first, item.count,
                                        item.first_head, Config::kNeedsDs);
  Steps<Config> steps(params.problem.forward, item);
  Step next = steps.next();
  copy_step(params, storage, next, 0);
  const RowStatistics<kWidth> of_rows(params, item, Config::kHoldsKeys ? Config::kHeld : first_row);

  float qk_sums[1][Config::kDimQk / 2] = {}, value_sums[1][Config::kDimV / 2] = {};
  NO_UNROLL
  for (int stage = 0;; stage ^= 1) {
    ptx::drain_copies();
    __syncthreads();
    const Step step = next;
    if (!step.is_last) copy_step(params, storage, next = steps.next(), stage ^ 1);
    const auto& streamed = storage.streamed[stage];
    const ScoreGradients<Config> rules({params.problem.forward, item, first_row, step});

    // S = Q Kᵀ and dP = dO Vᵀ
    float scores[kWidth / 2] = {}, gradients[kWidth / 2] = {};
    warp::mma_ABt<kDtype, 1>([&](int) { return scores; }, operand(storage.held.qk, first_row),
                             operand(streamed.qk));
    if constexpr (Config::kNeedsDs) {
      warp::mma_ABt<kDtype, 1>([&](int) { return gradients; }, operand(storage.held.v, first_row),
                               operand(streamed.v));
    }

    // P and dS
    if constexpr (Config::kHoldsKeys) {
      const ColumnStatistics<kWidth> of_columns{ptx::shared_address(storage.statistics[stage])};
      rules.apply(scores, gradients, of_columns, [] {});
    } else {
      rules.apply(scores, gradients, of_rows, [] {});
    }

    // dV += Pᵀ dO, and dK += dSᵀ Q or dQ += dS K
    uint32_t packed[1][kWidth / 16][4];
    if constexpr (Config::kSumsValues) {
      pack_weights<kDtype>(packed[0], scores);
      warp::mma_AB<kDtype>(value_sums, packed, operand(streamed.v));
    }
    if constexpr (Config::kNeedsDs) {
      pack_weights<kDtype>(packed[0], gradients);
      warp::mma_AB<kDtype>(qk_sums, packed, operand(streamed.qk));
    }
    if (step.is_last) break;
  }

  const ResultWriter<Config> writer(params, item, first_row);
  if constexpr (Config::kSumsValues) writer.write_values(value_sums[0]);
  if constexpr (Config::kNeedsDs) writer.write_qk(qk_sums[0]);
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::Spec::shared_bytes);
  ptx::follow_previous_kernel();
  const Tiling& tiling = Config::kHoldsKeys ? params.schedule.keys : params.schedule.queries;
  if (int(blockIdx.x) >= tiling.offsets[params.problem.forward.batch] * tiling.order.lanes) return;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) storage.item = tiling.items[blockIdx.x];
  __syncthreads();
  sweep<Config>(params, storage);
}

}  // namespace attngen::backward::portable
