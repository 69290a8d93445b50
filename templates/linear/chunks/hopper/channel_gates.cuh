// The roles in a block of Kimi Delta Attention, where preparing is most of the work. One warpgroup loads, two
// take turns to prepare, and one carries the sheets and moves their values and results.
#pragma once

#include "linear/chunks/channel_gates.cuh"
#include "linear/chunks/hopper/ring.cuh"
#include "linear/chunks/load_gates.cuh"

namespace attngen::linear::chunks::hopper {

template <class Config>
class ChannelGateBlock {
  static constexpr int kPreparers = 2;

 public:
  using Storage = Ring<Config>;
  static constexpr int kThreads = (kPreparers + 2) * kWarpgroupThreads;

  DEVICE static void run(const Params& params) {
    auto& ring = ptx::shared_storage<Storage>();
    if (threadIdx.x == 0) {
      ring.landed.init(1 + kBands, 1);
      ring.prepared.init(kBands, kBands);
      ptx::fence_barrier_init();
    }
    __syncthreads();

    const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
    if (warpgroup < kPreparers) {
      ptx::shrink_registers<112>();
      prepare(params, ring, warpgroup);
    } else if (warpgroup == kPreparers) {
      ptx::shrink_registers<40>();
      load(params, ring);
    } else {
      ptx::grow_registers<248>();
      carry_state<ValueTile, Config::kSheets>(params, ring, 0);
    }
  }

 private:
  // Until each preparer has had an empty span.
  DEVICE static void load(const Params& params, Storage& ring) {
    NO_UNROLL
    for (uint32_t use = 0, ends = 0; ends < kPreparers; ++use) {
      const Span& span = ring.take_span(params, use);
      const Stage<Config> stage = ring.at(use);
      ptx::Mbarrier& landed = ring.landed.full(use);
      const ChannelGateLoader<Config> loader(params.problem, span, stage);

      ring.prepared.wait_empty(use);
      ends += !span.count;
      if (stage.band() == kBands - 1 && ptx::elect_one()) {
        stage.factors.span = span;
        start_copies(params, stage, span, landed);
      }
      __syncwarp();
      loader.fill(stage, span);
      landed.hold_for_copies();
      landed.arrive_as_warp();
    }
    ptx::drain_copies();
  }

  DEVICE static void prepare(const Params& params, Storage& ring, int own) {
    NO_UNROLL
    for (uint32_t use = own;; use += kPreparers) {
      const Stage<Config> stage = ring.at(use);
      ring.landed.wait_full(use);
      if (!stage.factors.span.count) return;
      clear_tail(stage, stage.factors.span.count);
      ChannelGatePreparer<Config>::prepare(params, stage);
      ptx::fence_async_proxy();
      ring.prepared.full(use).arrive_as_warp();
    }
  }
};

}  // namespace attngen::linear::chunks::hopper
