// The shared memory of the Hopper prefill kernel, and who waits for whom.
#pragma once

#include "attention/prefill/hopper/key_map.h"
#include "attention/prefill/row_writer.cuh"
#include "attention/prefill/tile_queue.cuh"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"

namespace attngen::prefill::hopper {

// Named barriers.
constexpr int kTileWanted = 1;  // the TMA warp arrives, and the scheduling warp waits
constexpr int kFirstTurn = 2;   // plus i: consumer i waits for its turn, and the one before it arrives
constexpr int kFirstVote = 5;   // plus i: consumer i decides whether to skip a step

constexpr int kLandedStages = 3;

// 8-bit channels lie in pairs, where 16-bit ones would.
template <class Config, int kRows, int kChannels>
using BufferOf = SwizzledTile<kRows, Config::kIs8Bit ? kChannels / 2 : kChannels>;

// Hopper's 8-bit product cannot transpose an operand. So V lands here, and the producer transposes it into a
// stage.
template <class Config>
struct LandedValues {
  static constexpr int kLandedKeys =
      Config::kUsesTma ? keys_of_a_piece(Config::kKeys, Config::kDimV) : Config::kKeys;
  BufferOf<Config, kLandedKeys, Config::kDimV> landed[Config::kUsesTma ? kLandedStages : 1];
};
struct Nothing {};

template <class Config>
struct Storage : std::conditional_t<Config::kTransposesValues, LandedValues<Config>, Nothing> {
  static constexpr int kConsumers = Config::kRows / kWarpgroupRows;
  using QBuffer = BufferOf<Config, Config::kRows, Config::kDimQk>;
  using KBuffer = BufferOf<Config, Config::kKeys, Config::kDimQk>;
  // Transposed, V gains eight rows of ones, so that the product also sums the weights.
  using VBuffer =
      std::conditional_t<Config::kTransposesValues, BufferOf<Config, Config::kDimV + 8, Config::kKeys>,
                         BufferOf<Config, Config::kKeys, Config::kDimV>>;
  static constexpr int kTransposingWarps = 2;  // with TMA
  // A tile's first product with K then runs beside the last product with V of the tile before. Skipping and
  // biases leave no registers for that, and with three consumers nor do ALiBi and softcapping.
  static constexpr bool kChainsTiles =
      Config::kQueryStages > 1 && !Config::kIs8Bit && !Config::kSkipsSoftmax &&
      Config::kBias == Option::off &&
      (kConsumers < 3 || (Config::kAlibi == Option::off && Config::kSoftcapping == Option::off));

  QBuffer q[Config::kQueryStages];
  KBuffer k[Config::kKeyStages];
  VBuffer v[Config::kKeyStages];

  // For each consumer warp: all of its output if there is room, or else what a transpose needs.
  using StagedOutput = SwizzledTile<16, Config::kDimV>;
  static constexpr bool kStoresByTma = Config::kStagingBytes == sizeof(StagedOutput);
  using Staging = std::conditional_t<kStoresByTma, StagedOutput, StagedTranspose::Space>;
  std::conditional_t<Config::kStagingBytes == 0, Nothing, Staging> staging[4 * kConsumers];

  // A buffer is full once its bytes and one thread (TMA), or all 128 gathering threads, have arrived. It is
  // empty again once each reader has: on Hopper, one lane of each consumer warp.
  ptx::Pipeline<Config::kQueryStages> q_pipeline;
  ptx::Pipeline<Config::kKeyStages> k_pipeline, v_pipeline;
  ptx::Pipeline<kLandedStages> landed_pipeline;  // from TMA to the transposing warps
  uint32_t landed_end;                           // the use that brings no values, once it is known

  // A tile's description is published by its Q buffer's barrier. Consumers read it until their epilogue,
  // which follows their release of Q, and the producer writes it before it waits for a Q buffer: hence two
  // more.
  static constexpr int kTileSlots = Config::kQueryStages + 2;
  Work<Config> slots[kTileSlots];
  ptx::Mbarrier described[kTileSlots];  // tells the loaders that a slot is written
  TileQueue<Config> queue;

  DEVICE Work<Config>& work(uint32_t use) { return slots[use % kTileSlots]; }

  DEVICE void init(int query_readers, int key_readers) {
    const int loaders = Config::kUsesTma ? 1 : kWarpgroupThreads;
    q_pipeline.init(1, query_readers);
    k_pipeline.init(loaders, key_readers);
    constexpr bool kTransposesApart = Config::kTransposesValues && Config::kUsesTma;
    v_pipeline.init(kTransposesApart ? 32 * kTransposingWarps : loaders, key_readers);
    if constexpr (kTransposesApart) {
      landed_pipeline.init(1, 32 * kTransposingWarps);
      landed_end = ~0u;
    }
    queue.init();
    for (ptx::Mbarrier& barrier : described) barrier.init(1);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::prefill::hopper
