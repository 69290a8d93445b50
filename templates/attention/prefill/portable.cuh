// Prefill on mma.sync and cp.async: persistent blocks of four warps. K and V have one buffer each, and each
// is refilled while the other is in use.
#pragma once

#include "attention/parts/gather.cuh"
#include "attention/parts/warp_rows.cuh"
#include "attention/prefill/combine.cuh"
#include "attention/prefill/inspection.cuh"
#include "attention/prefill/params.h"
#include "attention/prefill/row_writer.cuh"
#include "attention/prefill/tile_queue.cuh"

namespace attngen::prefill::portable {

constexpr int kWarps = 4;

template <class Config>
struct Buffers {
  SwizzledTile<Config::kRows, Config::kDimQk> q;
  SwizzledTile<Config::kKeys, Config::kDimQk> k;
  SwizzledTile<Config::kKeys, Config::kDimV> v;
};

template <class Config>
struct Desk {
  Work<Config> work, next;  // in fixed places, since no register is free to say which is which
  TileQueue<Config> queue;
};

template <class Config>
DEVICE void attend(const Params& params, Work<Config>& work, Buffers<Config>& buffers) {
  const Problem& problem = params.problem;
  using attention::KvGather;
  using attention::Side;
  constexpr int kWarpRows = Config::kRows / kWarps, kWarpKeys = Config::kKeys / kWarps;
  const Tile& tile = work.tile;
  const int warp = threadIdx.x / 32;
  const KvGather<Config, Side::keys, decltype(buffers.k), kWarpKeys> keys(problem, buffers.k,
                                                                          warp * kWarpKeys);
  const KvGather<Config, Side::values, decltype(buffers.v), kWarpKeys> values(problem, buffers.v,
                                                                              warp * kWarpKeys);
  const auto locate = [&](int step) {
    const uint32_t thread = threadIdx.x + varying_zero(tile.keys.steps);
    return attention::locate_column<Config>(problem, tile, tile.keys.span(step, Config::kKeys),
                                            thread / 32 * kWarpKeys + thread % 32 % kWarpKeys);
  };
  // Afterwards the gathered buffer is whole, and every warp is done with the other one.
  const auto land = [&](const auto& gather, attention::KeyPlace place) {
    ptx::drain_copies();
    gather.finish(place, tile.kv_head);
    __syncthreads();
  };

  int step = work.first_step(problem);
  attention::KeyPlace place = locate(step);
  place.check<Config>(problem, work.tile, work.bad_page);
  const attention::QueryGather<Config, decltype(buffers.q), kWarpRows> queries(buffers.q, warp * kWarpRows);
  queries.start(problem, tile);
  keys.start(place, tile.kv_head);
  attention::WarpRows<Config, kWarpRows / 16, Config::kKeys> rows(problem, tile, warp * kWarpRows);
  attention::Skipper<kWarpRows / 16> skipper(problem.skipping.prefill_factor, tile, warp * kWarpRows);
  if constexpr (Config::kIs8Bit) {
    ptx::drain_copies();
    queries.finish();
  }

  // Gives the next step.
  const auto attend_step = [&](int step) {
    // S = Q Kᵀ, while V is copied
    land(keys, place);
    values.start(place, tile.kv_head);
    const int next_step = work.step_after(problem, step);
    const attention::KeyPlace next = locate(greater(next_step, 0));
    rows.multiply_keys(buffers.q, buffers.k);

    // P = softmax(S) and O += P V, while the next K is copied
    land(values, place);
    place = next;
    if (next_step >= 0) {
      place.check<Config>(problem, work.tile, work.bad_page);
      keys.start(place, tile.kv_head);
    }
    rows.apply_rules([&] { return tile.keys.span(step, Config::kKeys); },
                     tile.keys.needs_mask(step) || work.has_custom_mask(problem, step));
    if (!rows.is_negligible(skipper)) {
      rows.take_softmax();
      rows.multiply_values(buffers.v);
    }
    return next_step;
  };

  NO_UNROLL
  while (step >= 0) {
    const int next_step = attend_step(step);
    if (ends_span<Config>(step, next_step)) {
      float* const carried = (&params)[varying_zero(tile.keys.steps)].schedule.carried;
      const bool takes = work.has_ended_a_span(problem, step), leaves = next_step >= 0;
      if (carried && (takes || leaves))
        rows.carry(carried_place<Config>(carried, threadIdx.x + varying_zero(tile.keys.steps), kWarpRows),
                   carried_floats(Config::kDimV), takes, leaves);
    }
    step = next_step;
  }
  if (Config::kPaged != Option::off && threadIdx.x == 0)
    attention::report_page(problem, tile.sequence.index, work.bad_page);
  if (Config::kSkipsSoftmax && ptx::lane() == 0) skipper.report(problem.skipping);
  UNROLL
  for (int band = 0; band < kWarpRows / 16; ++band) {
    scale_channels<Config>(problem, tile, rows.output(band));
    UNROLL
    for (int half = 0; half < 2; ++half) {
      RowWriter<Config>(problem, tile, warp * kWarpRows + 16 * band, half, rows.softmax(band), rows.to_log2(),
                        work.part())
          .write(rows.output(band), ShuffleTranspose{});
    }
  }
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(Config::kThreads == 32 * kWarps);
  static_assert(sizeof(Buffers<Config>) + sizeof(Desk<Config>) <= Config::kSharedBytes);
  auto& buffers = ptx::shared_storage<Buffers<Config>>();
  auto& [work, next, queue] = *reinterpret_cast<Desk<Config>*>(&buffers + 1);
  if (threadIdx.x == 0) queue.init(), work.tile.keys.steps = 0;
  if (threadIdx.x / 32 == 1 && !params.schedule.is_late) inspect_batch<Config>(params.problem);
  __syncwarp();
  for (;;) {
    if (threadIdx.x < 32) {
      queue.take_next((&params.problem)[varying_zero(work.tile.keys.steps)], params.schedule, next);
    }
    __syncthreads();
    if (next.is_end()) return;
    static_assert(sizeof work <= Config::kThreads * sizeof(uint64_t));
    if (threadIdx.x < sizeof work / sizeof(uint64_t))
      reinterpret_cast<uint64_t*>(&work)[threadIdx.x] = reinterpret_cast<uint64_t*>(&next)[threadIdx.x];
    __syncthreads();
    attend<Config>(params, work, buffers);
  }
}

}  // namespace attngen::prefill::portable
