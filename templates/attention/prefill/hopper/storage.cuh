// The shared memory of the Hopper prefill kernel, and all of its barriers. A reader is one lane of each
// consumer warp. "Bytes" are those of a TMA copy, with the thread that asks for it.
//
//   Pipeline         Guards    Full when                                       Empty when
//   q_pipeline       q, slots  its bytes have come, or the work has ended      each reader's last S is done
//   k_pipeline       k         its bytes or all the gathering threads arrive   each reader's S is done
//   v_pipeline       v         as K, or the transposing threads arrive         each reader's P V is done
//   landed_pipeline  landed    its bytes have come                             the transposing threads arrive
//
//   Barrier          Who arrives                                  Who waits
//   described        a lane of the warp that has written a slot   the loaders
//   kTileWanted      the loading warps, near the end of a tile    the scheduling warp, unless it loads too
//   kFirstTurn + i   the consumer before i, as its turn ends      consumer i
//   kFirstVote + i   consumer i, once it knows what to skip       consumer i
//
// In a pair of blocks, each consumer warp has an Exchange for its scores, and the queue has one for tickets.
//
//   Barrier          Who arrives                                  Who waits
//   landed           its own warp, and the other block's bytes    its own warp, before it reads them
//   taken            the other block's warp, once it has read     its own warp, before it sends again
//   the cluster's    all threads, at the start and at the end     all threads
//
// In a relay, both blocks fill each stage of K and V, and its readers are one consumer's warps in each.
//
//   Pipeline         Guards    Full when                                       Empty when
//   baton.pipeline   baton     the first consumer's warps have written it      the second's have read it
#pragma once

#include "attention/parts/staged_bias.cuh"
#include "attention/prefill/hopper/block_scales.cuh"
#include "attention/prefill/hopper/key_map.h"
#include "attention/prefill/row_writer.cuh"
#include "attention/prefill/tile_queue.cuh"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"

namespace attngen::prefill::hopper {

constexpr int kTileWanted = 1, kFirstTurn = 2, kFirstVote = 5;  // named barriers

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

// What a relay's first consumer hands the second for each step. A thread's goes to the same thread there.
template <class Config>
struct Baton {
  struct State {
    OnlineSoftmax<Config::kDtype> softmax;
    float to_log2;
    bool owes_rescale;
  };

  uint4 weights[Config::kKeys / 16][kWarpgroupThreads];
  State states[kWarpgroupThreads];
  ptx::Pipeline<1> pipeline;
};

template <class Config>
struct Storage : std::conditional_t<Config::kTransposesValues, LandedValues<Config>, Nothing> {
  static constexpr bool kIsPaired = Config::kTileBlocks == 2;
  static constexpr int kConsumers = Config::kRows / kWarpgroupRows;
  static constexpr bool kSwapsScores = kIsPaired && !Config::kRelays;
  // In a relay, a stage holds only some of a step's channels.
  static constexpr int kKeyPieces = Config::kRelays ? 4 : 1;
  static constexpr int kKeyStages = Config::kRelays ? kKeyPieces + 1 : Config::kKeyStages;
  using QBuffer = BufferOf<Config, Config::kRelays ? kWarpgroupRows : Config::kRows, Config::kDimQk>;
  using KBuffer = BufferOf<Config, Config::kKeys, Config::kDimQk / kKeyPieces>;
  // Transposed, V gains eight rows of ones, so that the product also sums the weights.
  using VBuffer =
      std::conditional_t<Config::kTransposesValues, BufferOf<Config, Config::kDimV + 8, Config::kKeys>,
                         BufferOf<Config, Config::kKeys, Config::kDimV>>;
  static constexpr int kTransposingWarps = 2;  // with TMA
  static constexpr bool kStagesScales = Config::kTransposesValues && Config::kUsesTma &&
                                        !Config::kSkipsSoftmax &&
                                        (Config::kSage == Option::on || Config::kInputDtype == Dtype::int8);
  // A tile's first product with K then runs beside the last product with V of the tile before. Biases
  // leave no registers for that, and with three consumers nor do ALiBi and softcapping.
  static constexpr bool kChainsTiles =
      Config::kQueryStages > 1 && !Config::kIs8Bit && !kIsPaired && Config::kBias == Option::off &&
      (kConsumers < 3 || (Config::kAlibi == Option::off && Config::kSoftcapping == Option::off));

  QBuffer q[Config::kQueryStages];
  KBuffer k[kKeyStages];
  VBuffer v[Config::kKeyStages];

  // For each consumer warp: all of its output if there is room, or else what a transpose needs.
  // Until then, that room serves a staged bias or FarSteps.
  using StagedOutput = SwizzledTile<16, Config::kDimV>;
  static constexpr bool kStoresByTma = !Config::kIs8Bit && Config::kStagingBytes >= sizeof(StagedOutput);
  static_assert(!Config::kStagesBias ||
                Config::kStagingBytes >= attention::StagedBias<Config, Config::kKeys>::kBytes);
  struct alignas(kStoresByTma ? alignof(StagedOutput) : 16) Staging {
    unsigned char bytes[greater(Config::kStagingBytes, 1)];
  };
  std::conditional_t<Config::kStagingBytes == 0, Nothing, Staging> staging[4 * kConsumers];

  ptx::Pipeline<Config::kQueryStages> q_pipeline;
  ptx::Pipeline<kKeyStages> k_pipeline;
  ptx::Pipeline<Config::kKeyStages> v_pipeline;
  ptx::Pipeline<kLandedStages> landed_pipeline;
  uint32_t landed_end;  // the use that brings no values, once it is known

  // A tile's description is published by its Q buffer's barrier. Consumers read it until their epilogue,
  // which follows their release of Q, and the producer writes it before it waits for a Q buffer: hence two
  // more.
  static constexpr int kTileSlots = Config::kQueryStages + 2;
  Work<Config> slots[kTileSlots];
  ptx::Mbarrier described[kTileSlots];
  TileQueue<Config> queue;
  std::conditional_t<kSwapsScores, Exchange<Config::kKeys / 8>, Nothing> exchanges[4 * kConsumers];
  std::conditional_t<Config::kRelays, Baton<Config>, Nothing> baton;
  std::conditional_t<kStagesScales, BlockScales<Config::kKeys>, Nothing> k_scales[kKeyStages];  // part of k
  // The last even and odd step that each consumer warp has taken; see warp_skipper.cuh.
  std::conditional_t<Config::kSkipsSoftmax, uint32_t[4 * kConsumers], Nothing> last_taken[2];

  DEVICE Work<Config>& work(uint32_t use) { return slots[use % kTileSlots]; }
  DEVICE uint32_t q_address(uint32_t use) const { return ptx::shared_address(&q[q_pipeline.stage(use)]); }
  DEVICE uint32_t k_address(uint32_t use) const { return ptx::shared_address(&k[k_pipeline.stage(use)]); }
  DEVICE uint32_t v_address(uint32_t use) const { return ptx::shared_address(&v[v_pipeline.stage(use)]); }

  // Returns once the tensor cores may read that stage of K or V.
  DEVICE static void wait_for(ptx::Pipeline<Config::kKeyStages>& pipeline, uint32_t use) {
    pipeline.wait_full(use);
    // Plain cp.async copies arrive by themselves, so their writer never gets to fence them.
    constexpr bool kPlainCopies = Config::kIs8Bit || Config::kKeyFormat == KvDtype::same;
    if constexpr (!Config::kUsesTma && kPlainCopies) ptx::fence_async_proxy();
  }

  DEVICE void init(int query_readers, int key_readers) {
    const int loaders = Config::kUsesTma ? 1 : 32 * Config::kLoadingWarps;
    q_pipeline.init(1, query_readers);
    k_pipeline.init(loaders, key_readers);
    constexpr bool kTransposesApart = Config::kTransposesValues && Config::kUsesTma;
    v_pipeline.init(kTransposesApart ? 32 * kTransposingWarps : loaders, key_readers);
    if constexpr (kTransposesApart) {
      landed_pipeline.init(1, 32 * kTransposingWarps);
      landed_end = ~0u;
    }
    queue.init();
    if constexpr (Config::kSkipsSoftmax) {
      for (int warp = 0; warp < 4 * kConsumers; ++warp) last_taken[0][warp] = last_taken[1][warp] = ~0u;
    }
    if constexpr (kSwapsScores) {
      for (auto& exchange : exchanges) exchange.init();
    }
    if constexpr (Config::kRelays) baton.pipeline.init(4, 4);
    for (ptx::Mbarrier& barrier : described) barrier.init(1);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::prefill::hopper
