// A block's shared memory, and its barriers:
//
//   barrier          protects                    filled by          emptied by
//   item_pipeline    items                       the loader         the consumers' and the adders' warps
//   held_pipeline    held                        TMA                the consumers' warps
//   stream_pipeline  streamed, statistics, steps the loader, TMA    the consumers' warps
//   ds_written       ds                          the consumers' warps
//   ds_read          ds                                             the consumers' warps
//   sum_pipeline     query_sums                  one consumer's warps  an adder
//   weight_pipeline  weights                     the first consumer the second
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

  Ds ds;
  float4 query_sums[kAdders][Config::kPartRows / 8][kWarpgroupThreads];
};

template <class Config, bool = Config::kSplitsRoles>
struct WeightStorage {};

template <class Config>
struct WeightStorage<Config, true> {
  float4 weights[Config::kWidth / 8][kWarpgroupThreads];
};

template <class Config>
struct Storage : QueryStorage<Config>, WeightStorage<Config> {
  static constexpr int kStages = Config::Spec::stages, kHeldStages = Config::Spec::held_stages;
  using Held = TilePair<Config, Config::kHeld>;
  using Streamed = TilePair<Config, Config::kWidth>;

  Held held[kHeldStages];
  Streamed streamed[kStages];
  alignas(16) float statistics[kStages][kStatistics * Config::Spec::rows];
  Item items[2];  // one without steps ends the block
  Step steps[kStages];

  ptx::Pipeline<2> item_pipeline;
  ptx::Pipeline<kHeldStages> held_pipeline;
  ptx::Pipeline<kStages> stream_pipeline;
  ptx::Pipeline<1> weight_pipeline;
  ptx::Mbarrier ds_written, ds_read;
  // Its uses are jobs: one part of one step's dQ. The adders take them in turn, so each has a stage.
  ptx::Pipeline<kAdders> sum_pipeline;

  DEVICE void init() {
    item_pipeline.init(1, kConsumerWarps + (Config::kIsFused ? kAdders : 0));
    held_pipeline.init(1, kConsumerWarps);
    stream_pipeline.init(1, kConsumerWarps);
    ds_written.init(kConsumerWarps);
    weight_pipeline.init(kConsumerWarps / kConsumers, kConsumerWarps / kConsumers);
    ds_read.init(kConsumerWarps);
    sum_pipeline.init(kConsumerWarps / kConsumers, 1);
    ptx::fence_barrier_init();
  }

  DEVICE Item& item(uint32_t use) { return items[item_pipeline.stage(use)]; }
};

}  // namespace attngen::backward::hopper
