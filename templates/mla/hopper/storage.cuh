// The shared memory of the Hopper kernel, and who waits for whom.
#pragma once

#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "device/ptx/warp.cuh"
#include "device/swizzled_tile.h"
#include "mla/schedule.h"

namespace attngen::mla::hopper {

constexpr int kRows = kWarpgroupRows, kKeys = kStepKeys;  // of a tile, and of a stage
constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kWarps = 4, kBandRows = kRows / kWarps;  // of a warpgroup, and of each of its warps
constexpr int kLoadingWarps = 2 * kWarps;              // those of the output warpgroups

// A thread's place in its warpgroup. `use >> 31` is 0, but keeps the compiler from hoisting all that follows
// from the place out of the loops, where no register is free.
struct Thread {
  DEVICE explicit Thread(uint32_t use) : index((threadIdx.x + (use >> 31)) % kWarpgroupThreads) {}

  uint32_t index, warp = index / 32, lane = index % 32, quad = index / 4, first_row = warp * kBandRows;
};

// What a use of a stage holds. A segment is one use for its queries, and then one for each step.
struct Contents {
  static constexpr int kQueries = -2, kStep = -1;

  int ends;  // one of those, or the unit whose segment ends with this step
  int slot;  // of that segment
};

// 16 channels of the queries as wgmma reads them without a swizzle: [row / 8][chunk][row % 8].
struct alignas(128) QuerySlice {
  uint4 chunks[8][2][8];

  DEVICE uint64_t descriptor() const {
    constexpr uint64_t kStrides = uint64_t{sizeof(chunks[0]) / 16} << 32 | sizeof(chunks[0][0]) / 16 << 16;
    return kStrides | (ptx::shared_address(this) & 0x3ffff) >> 4;
  }
};

template <class Config>
struct Storage {
  static constexpr int kStages = Config::kKeyStages;
  static constexpr int kLatentSlabs = Config::kLatentDim / kSlabChannels;

  // The last slab holds the RoPE channels until the scores are known, and then the weights.
  using Stage = SwizzledTile<kStepKeys, Config::kLatentDim + kSlabChannels>;
  static constexpr uint32_t kWeightsOffset = kLatentSlabs * Stage::kSlabBytes;

  Stage stages[kStages];
  QuerySlice spare_queries[5];  // for which the softmax warpgroup has no registers

  // A stage goes from the loader to the softmax warpgroup, on to the output warpgroups, and back.
  //   barrier          who arrives                      who waits           for
  //   pipeline.full    8 output warps, and the bytes    softmax warpgroup   the stage, `present`
  //   weights_ready    4 softmax warps                  output warpgroups   P, `factors`, `contents`
  //   pipeline.empty   8 output warps, after O += P V   all three           room in the stage and `factors`
  ptx::Pipeline<kStages> pipeline;
  ptx::Mbarrier weights_ready[kStages];
  // The softmax warps meet before they overwrite what another of them may still read, or read what it wrote.
  static constexpr int kSoftmaxBarrier = 1;

  // A bit for each key that exists.
  alignas(8) uint8_t present[kStages][kLoadingWarps];

  // What the output of each quad's two rows is to be rescaled by before a step. Queries need no factors, so
  // the use after a segment's last step has those of its epilogue.
  float2 factors[kStages][kRows / 2];
  Contents contents[kStages];

  BlockWork work;

  DEVICE static uint32_t stage(uint32_t use) { return ptx::Pipeline<kStages>::stage(use); }

  DEVICE void init() {
    pipeline.init(kLoadingWarps, kLoadingWarps);
    for (ptx::Mbarrier& barrier : weights_ready) barrier.init(kWarps);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::mla::hopper
