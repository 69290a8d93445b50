// A warpgroup that keeps one side of O's channels. The two read a stage last, so they also refill it.
#pragma once

#include "device/products.cuh"
#include "mla/epilogue.cuh"
#include "mla/hopper/loader.cuh"

namespace attngen::mla::hopper {

template <class Config>
class OutputWarpgroup {
 public:
  DEVICE OutputWarpgroup(const Params& params, Storage<Config>& storage, int warp)
      : params_(params), storage_(storage), side_(warp / kWarps), loader_(params, storage, warp) {}

  DEVICE void run() {
    Output output = {};
    // The first rounds only fill the stages.
    NO_UNROLL
    for (int use = -Shared::kStages; use < int(loader_.uses()); ++use) {
      const int looked_up = loader_.look_ahead();
      const Contents contents = use < 0 ? Contents{Contents::kQueries, 0} : step(output, use);
      loader_.advance(looked_up);
      if (contents.ends < 0) continue;
      store(output, contents, loader_.uses(), factors(use + 1));
      UNROLL
      for (float& x : output) x = 0;
    }
  }

 private:
  using Shared = Storage<Config>;
  using Stage = typename Shared::Stage;
  // With an odd number of latent slabs, the right side also multiplies the last slab, and stores none of it.
  static constexpr int kSideSlabs = ceil_div(Shared::kLatentSlabs, 2), kChannels = kSideSlabs * kSlabChannels;
  using Values = warpgroup::Operand<SwizzledTile<kStepKeys, kChannels>, Inner::rows>;
  using Output = float[kChannels / 2];

  DEVICE float2 factors(uint32_t use) const { return storage_.factors[Shared::stage(use)][Thread(use).quad]; }

  DEVICE Contents step(Output& output, uint32_t use) {
    const uint32_t stage = Shared::stage(use);
    storage_.weights_ready[stage].wait(storage_.pipeline.phase(use));
    const Contents contents{ptx::uniform(storage_.contents[stage].ends),
                            ptx::uniform(storage_.contents[stage].slot)};
    if (contents.ends != Contents::kQueries) {
      // O *= 2^(old max - new max)
      const float2 rescale = factors(use);
      if (__any_sync(ptx::kAllLanes, rescale.x != 1 || rescale.y != 1)) {
        UNROLL
        for (int i = 0; i < kChannels / 2; ++i) output[i] *= i / 2 % 2 ? rescale.y : rescale.x;
      }
      // O += P V
      const uint32_t address = ptx::shared_address(&storage_.stages[stage]);
      const warpgroup::Operand<Stage> weights(address + Shared::kWeightsOffset);
      const Values values(address + side_ * kSideSlabs * Stage::kSlabBytes);
      warpgroup::mma_AB<Config::kDtype>(output, weights, values, /*accumulate=*/true);
      loader_.mark_full(use + 1);
      warpgroup::mma_wait(output);
    } else {
      loader_.mark_full(use + 1);
    }
    storage_.pipeline.empty(use).arrive_as_warp();
    return contents;
  }

  DEVICE void store(const Output& output, Contents contents, uint32_t use, float2 factors) const {
    const int first_channel = side_ * kChannels;
    const int channels =
        Shared::kLatentSlabs % 2 ? lesser(Config::kLatentDim - first_channel, kChannels) : kChannels;
    const Thread thread(use);
    store_rows<Config>(params_, contents.ends, contents.slot, storage_.work.first_row + thread.first_row,
                       thread.lane, output, factors, first_channel, channels);
  }

  const Params& params_;
  Shared& storage_;
  int side_;
  Loader<Config> loader_;
};

}  // namespace attngen::mla::hopper
