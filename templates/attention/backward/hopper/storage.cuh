// A block's shared memory, and its barriers:
//
//   barrier          protects                    filled by          emptied by
//   item_pipeline    items                       the loader         the consumers' and the adders' warps
//   held_pipeline    held                        TMA                the consumers' warps
//   stream_pipeline  streamed, statistics, steps the loader, TMA    the consumers' warps
//   ds_written       ds; all warps have also     the consumers' warps
//                    finished with the other one
//   sums_full        a part of query_sums, for   its consumer's warps
//                    one of the adders
//   sums_empty       that part                                      the adder
//   kFirstTurn + i   the tensor cores, for consumer i; the other consumer arrives
#pragma once

#include "attention/backward/config.cuh"
#include "attention/backward/items.h"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"

namespace attngen::backward::hopper {

constexpr int kConsumers = kSumParts, kConsumerWarps = 4 * kConsumers;
constexpr int kAdders = 3;  // the warps beside the loader
constexpr int kFirstTurn = 1;

template <class Config, bool = Config::kIsFused>
struct QueryStorage {};

template <class Config>
struct QueryStorage<Config, true> {
  using Ds = SwizzledTile<Config::kWidth, Config::kHeld>;  // by query and key

  Ds ds[2];
  float4 query_sums[kSumParts][Config::kPartRows / 8][kWarpgroupThreads];
};

template <class Config>
struct Storage : QueryStorage<Config> {
  static constexpr int kStages = Config::Spec::stages, kHeldStages = Config::Spec::held_stages;
  using Held = TilePair<Config, Config::kHeld>;
  using Streamed = TilePair<Config, Config::kWidth>;

  Held held[kHeldStages];
  Streamed streamed[kStages];
  alignas(16) float statistics[kStages][2 * Config::Spec::rows];
  Item items[2];  // one without steps ends the block
  Step steps[kStages];

  ptx::Pipeline<2> item_pipeline;
  ptx::Pipeline<kHeldStages> held_pipeline;
  ptx::Pipeline<kStages> stream_pipeline;
  ptx::Mbarrier ds_written, sums_full[kSumParts * kAdders], sums_empty[kSumParts];

  DEVICE void init() {
    item_pipeline.init(1, kConsumerWarps + (Config::kIsFused ? kAdders : 0));
    held_pipeline.init(1, kConsumerWarps);
    stream_pipeline.init(1, kConsumerWarps);
    ds_written.init(kConsumerWarps);
    for (ptx::Mbarrier& barrier : sums_full) barrier.init(kConsumerWarps / kConsumers);
    for (ptx::Mbarrier& barrier : sums_empty) barrier.init(1);
    ptx::fence_barrier_init();
  }

  DEVICE Item& item(uint32_t use) { return items[item_pipeline.stage(use)]; }

  // A job is one part of one step's dQ. The block numbers them all, and the adders take them in turn.
  DEVICE ptx::Mbarrier& job_is_staged(uint32_t job) { return sums_full[job % (kSumParts * kAdders)]; }
  DEVICE static uint32_t job_phase(uint32_t job) { return job / (kSumParts * kAdders) % 2; }
};

}  // namespace attngen::backward::hopper
