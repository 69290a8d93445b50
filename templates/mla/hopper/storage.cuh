// The shared memory of the Hopper kernel, and who waits for whom.
#pragma once

#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "device/ptx/warp.cuh"
#include "device/swizzled_tile.h"
#include "mla/schedule.h"

namespace attngen::mla::hopper {

constexpr int kWarps = 4, kWarpRows = 16;
constexpr int kLoadingWarps = 2 * kWarps;

// A thread's place in its warpgroup. The turn adds 0, but keeps the compiler from hoisting all that follows
// from the place out of the loops, where no register is free.
struct Thread {
  DEVICE explicit Thread(uint32_t turn) : index((threadIdx.x + (turn >> 31)) % kWarpgroupThreads) {}

  uint32_t index, warp = index / 32, lane = index % 32, quad = index / 4, first_row = warp * kWarpRows;
};

// What a stage holds. A segment is its queries, and then its steps of keys.
struct Item {
  static constexpr int kQueries = -2, kStep = -1;

  int ends;  // one of those, or the request whose segment ends with this step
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
  static_assert(Config::kRows == 64 && Config::kKeys == kStepKeys);

  // The last slab holds the RoPE channels until the scores are known, and then the weights.
  using Stage = SwizzledTile<kStepKeys, Config::kLatentDim + kSlabChannels>;
  static constexpr uint32_t kWeightsOffset = kLatentSlabs * Stage::kSlabBytes;

  Stage stages[kStages];
  QuerySlice spare_queries[5];  // for which the scorer has no registers

  // A stage is full once its bytes have landed and each warp of the accumulators has arrived, and empty once
  // those warps have arrived again.
  ptx::Pipeline<kStages> pipeline;
  // Each warp of the scorer arrives once it has written the weights and its notes, and the accumulators wait.
  ptx::Mbarrier weighed[kStages];

  // From the loader to the scorer: a bit for each key that exists.
  alignas(8) uint8_t present[kStages][kLoadingWarps];

  // From the scorer to the accumulators: what the two rows of each quad are to be multiplied by before a
  // step. Queries need no factors, so the place after a segment's last step has those that end its rows.
  float2 factors[kStages][Config::kRows / 2];
  Item items[kStages];

  Share share;

  DEVICE static uint32_t stage(uint32_t turn) { return turn % kStages; }

  DEVICE void init() {
    pipeline.init(kLoadingWarps, kLoadingWarps);
    for (ptx::Mbarrier& barrier : weighed) barrier.init(kWarps);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::mla::hopper
