// The shared memory of the transposed kernel, and who waits for whom.
#pragma once

#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "mla/narrow/storage.cuh"

namespace attngen::mla::transposed {

constexpr int kLoadingWarps = kStepKeys / 32;              // a lane for each key
constexpr int kBandRows = 16, kSoftmaxWarps = kRows / 16;  // a warp for each band of heads
constexpr int kScoringWarps = 4;                           // a warpgroup
constexpr int kOutputWarps = kPackedLatent / kWarpChannels;
static_assert(kThreads == 32 * (kLoadingWarps + kSoftmaxWarps + kScoringWarps + kOutputWarps));

template <class Config>
struct RowLayout : narrow::RowLayout<Config> {
  using Stored = narrow::RowLayout<Config>;
  static constexpr bool kMayBeFp4 = Config::kKvDtype == KvDtype::packed_v41;
  // An odd number of 16 bytes, so that eight rows start in different banks.
  static constexpr int kBytes =
      Stored::kIsV3 ? kPackedBytes : Stored::kScalesOffset + (Stored::kIsV4 ? 16 : 48);
  static_assert(kBytes % 32 == 16);
};

// What a loading warp tells the others of its keys in a step.
struct Note {
  uint32_t present;  // a bit for each key that exists
  int slot;          // of the segment
  bool is_fp4, ends_segment, is_bad;
};

using Slab = SwizzledTile<kRows, kSlabChannels>;

template <class Config>
struct Storage {
  static constexpr int kStages = 4;
  using Stage = unsigned char[kStepKeys][RowLayout<Config>::kBytes];

  Slab queries[(Config::kLatentDim + Config::kRopeDim) / kSlabChannels];
  Slab weights[2];
  Stage stages[kStages];
  Note notes[kStages][kLoadingWarps];
  float scores[kRows][kStepKeys + 8];  // padded against bank conflicts
  // What each head's output is to be rescaled by before a step. After a segment's last step comes a use
  // without weights, which has the factors of the epilogue.
  float factors[2][kRows];
  BlockWork work;

  //   pipeline   filled by       read by             holds
  //   loaded     loading warps   all other warps     `stages`, `notes`
  //   scored     scoring warps   softmax warps       `scores`
  //   weighed    softmax warps   output warps        `weights`, `factors`
  ptx::Pipeline<kStages> loaded;
  ptx::Pipeline<1> scored;
  ptx::Pipeline<2> weighed;
  // The scoring warps meet before and after they replace `queries`.
  static constexpr int kQueriesBarrier = 1;

  DEVICE void init() {
    loaded.init(kLoadingWarps, kScoringWarps + kSoftmaxWarps + kOutputWarps);
    scored.init(kScoringWarps, kSoftmaxWarps);
    weighed.init(kSoftmaxWarps, kOutputWarps);
    ptx::fence_barrier_init();
  }

  DEVICE const Stage& stage(uint32_t use) const { return stages[use % kStages]; }
  DEVICE const Note& note(uint32_t use, int warp = 0) const { return notes[use % kStages][warp]; }
};

}  // namespace attngen::mla::transposed
