// The shared memory of the Hopper prefill kernel, and who waits for whom.
#pragma once

#include "common/swizzled_tile.h"
#include "prefill/row_writer.cuh"
#include "prefill/tile_queue.cuh"
#include "ptx/barriers.cuh"

namespace attngen::prefill::hopper {

constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;

// Named barriers.
constexpr int kTileWanted = 1;  // the TMA warp arrives, and the scheduling warp waits
constexpr int kTileReady = 2;   // the warp that wrote the next tile arrives, and the loading warps wait
constexpr int kFirstTurn = 3;  // plus i: consumer i waits for the tensor cores, and the one before it arrives

template <class Config>
struct Storage {
  static constexpr int kConsumers = Config::kRows / kWarpgroupRows;
  using QBuffer = SwizzledTile<Config::kRows, Config::kDimQk>;
  using KBuffer = SwizzledTile<Config::kKeys, Config::kDimQk>;
  using VBuffer = SwizzledTile<Config::kKeys, Config::kDimV>;

  QBuffer q[Config::kQueryStages];
  KBuffer k[Config::kKeyStages];
  VBuffer v[Config::kKeyStages];

  StagedTranspose::Space staging[Config::kStagesOutput ? 4 * kConsumers : 1];  // for each consumer warp

  // A buffer is full once its bytes and one thread (TMA), or all 128 gathering threads, have arrived. It is
  // empty again once one lane of each consumer warp has.
  ptx::Pipeline<Config::kQueryStages> q_pipeline;
  ptx::Pipeline<Config::kKeyStages> k_pipeline, v_pipeline;

  // A tile's description is published by its Q buffer's barrier. Consumers read it until their epilogue,
  // which follows their release of Q, and the producer writes it before it waits for a Q buffer: hence two
  // more.
  static constexpr int kTileSlots = Config::kQueryStages + 2;
  Work<Config> slots[kTileSlots];
  TileQueue<Config> queue;

  DEVICE Work<Config>& work(uint32_t turn) { return slots[turn % kTileSlots]; }

  DEVICE void init() {
    const int loaders = Config::kUsesTma ? 1 : kWarpgroupThreads;
    q_pipeline.init(1, 4 * kConsumers);
    k_pipeline.init(loaders, 4 * kConsumers);
    v_pipeline.init(loaders, 4 * kConsumers);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::prefill::hopper
