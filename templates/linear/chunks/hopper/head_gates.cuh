// The roles in a block of Gated DeltaNet or Mamba-2. Each is a chain of dependent steps that fills little of
// the multiprocessor, so a chunk's work is cut into as many chains as there are warpgroups:
//
//   the feeder    moves all tiles and gates
//   an inverter   starts T. Mamba-2 has none
//   a carrier     takes one sheet through the chunk
//
// If the blocks have one sheet each, two inverters take turns, and also finish T and find P. If they have
// two, there is one inverter, and the feeder takes over P, or the rest of T where a summary needs no P.
#pragma once

#include "linear/chunks/head_gates.cuh"
#include "linear/chunks/hopper/fed_values.cuh"
#include "linear/chunks/hopper/ring.cuh"
#include "linear/chunks/load_gates.cuh"

namespace attngen::linear::chunks::hopper {

template <class Config>
class HeadGateBlock {
  static constexpr bool kInverts = Config::kSubtracts;

 public:
  struct Storage : Ring<Config> {
    ptx::Pipeline<Config::kStages> handed;  // full: each warp of the inverter, once the feeder may take over
  };
  static constexpr int kThreads = (kInverts ? 4 : 2) * kWarpgroupThreads;

  DEVICE static void run(const Params& params) {
    auto& ring = ptx::shared_storage<Storage>();
    const int carriers = ptx::uniform(sheets_per_block<Config::kSheets>(params));
    const Help help{kInverts && carriers > 1 && params.summarises,
                    !kInverts || (carriers > 1 && !params.summarises)};
    if (threadIdx.x == 0) {
      ring.landed.init(kBands, 1);
      ring.handed.init(kBands, 1);
      ring.prepared.init((1 + (kInverts && help.scores)) * kBands + 1,
                         carriers * kBands);  // V lands on it too
      ptx::fence_barrier_init();
    }
    __syncthreads();

    const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
    const int first_carrier = kThreads / kWarpgroupThreads - carriers;
    if (warpgroup >= first_carrier) {
      if constexpr (kInverts) ptx::grow_registers<176>();
      carry_state<FedValueTile, 1>(params, ring, warpgroup - first_carrier);
    } else {
      if constexpr (kInverts) {
        ptx::shrink_registers<80>();
        if (warpgroup > 0) return invert(params, ring, help, warpgroup - 1, first_carrier - 1);
      }
      feed(params, ring, help);
    }
  }

 private:
  using Preparer = HeadGatePreparer<Config, Products<Config>>;

  // What the feeder takes over.
  struct Help {
    bool finishes, scores;
  };

  // The earlier a warp, the more of T it has to finish. Warp 0 loads Q and K.
  static constexpr int kValueWarp = 1, kFirstGateWarp = 2;
  static constexpr uint32_t kLead = Config::kStages - 1;  // of the feeder's loading over its help

  // A chunk's gates are on their way while the feeder helps with an earlier chunk, and the results that its
  // stage still holds leave meanwhile too.
  DEVICE static void feed(const Params& params, Storage& ring, Help help) {
    HeadGateLoader<Config> loader(params.problem);
    const int warp = ptx::uniform(Seat().band());
    NO_UNROLL
    for (uint32_t use = 0;; ++use) {
      const Span& span = ring.take_span(params, use);
      loader.fetch(span, span.starts_piece(), Seat(use));
      const bool has_more = use < kLead || take_over(params, ring, help, use - kLead);

      const Stage<Config> stage = ring.at(use);
      ptx::Mbarrier& landed = ring.landed.full(use);
      if (warp >= kFirstGateWarp) {
        loader.fill(stage, span, [&] { ring.prepared.wait_empty(use); });
        landed.arrive_as_warp();
      } else if (warp == kValueWarp) {
        if (ptx::elect_one()) {
          if (use > 0) start_loading_values(params, ring.at(use - 1), ring.prepared.full(use - 1));
          ring.prepared.wait_empty(use);
          if (use >= Config::kStages) start_storing_results(params, stage);
          stage.factors.span = span;
          landed.arrive();
          if (!has_more) ptx::wait_for_store_sources();
        }
      } else {
        ring.prepared.wait_empty(use);
        if (ptx::elect_one()) start_copies(params, stage, span, landed);
      }
      __syncwarp();
      if (!has_more) return;
    }
  }

  // False if the work has ended.
  DEVICE static bool take_over(const Params& params, Storage& ring, Help help, uint32_t use) {
    const Stage<Config> stage = ring.at(use);
    const int count = stage.factors.span.count;
    const bool needs_p = uses_queries<Config>(stage.factors.span);
    if (!count || !(help.finishes || help.scores)) return count;
    if constexpr (kInverts) {
      ring.handed.wait_full(use);
    } else {
      ring.landed.wait_full(use);
      mend_keys(params, stage, count);
    }
    if (help.scores) {
      Preparer::score(params, stage, needs_p);
    } else if constexpr (kInverts) {
      finish_inverse(stage, stage.kP);
    }
    ptx::fence_async_proxy();
    ring.prepared.full(use).arrive_as_warp();
    return true;
  }

  DEVICE static void invert(const Params& params, Storage& ring, Help help, int own, int inverters) {
    NO_UNROLL
    for (uint32_t use = own;; use += inverters) {
      const Stage<Config> stage = ring.at(use);
      ring.landed.wait_full(use);
      const int count = ptx::uniform(stage.factors.span.count);
      const int scratch = ptx::uniform(Preparer::scratch_of(stage));
      if (!count) return;
      mend_keys(params, stage, count);
      Preparer::start_inverse(params, stage, scratch, [&] {
        if (help.scores) ring.handed.full(use).arrive_as_warp();
      });
      if (!help.finishes) stage.sync(), finish_inverse(stage, scratch);
      if (!help.scores) Preparer::score(params, stage.unhoisted(count), /*needs_p=*/scratch != stage.kP);
      if (!help.finishes) ptx::fence_async_proxy();
      (help.finishes ? ring.handed.full(use) : ring.prepared.full(use)).arrive_as_warp();
    }
  }

  DEVICE static void mend_keys(const Params& params, const Stage<Config>& stage, int count) {
    const bool levels = levels_keys<Config>(params.problem);
    if (count == kChunkTokens && !levels) return;
    clear_tail(stage, count);
    if (levels) level_keys(stage);
    ptx::fence_async_proxy();
    stage.sync();
  }
};

}  // namespace attngen::linear::chunks::hopper
