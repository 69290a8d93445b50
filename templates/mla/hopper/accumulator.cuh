// A warpgroup that multiplies the weights by one side of the values. The two are the last to read a stage, so
// they also refill it.
#pragma once

#include "device/products.cuh"
#include "mla/hopper/loader.cuh"
#include "mla/rows.cuh"

namespace attngen::mla::hopper {

template <class Config>
class Accumulator {
 public:
  DEVICE Accumulator(const Params& params, Storage<Config>& storage, int warp)
      : params_(params), storage_(storage), side_(warp / kWarps), loader_(params, storage, warp) {}

  DEVICE void run() {
    Output output = {};
    // The first turns only fill the stages.
    NO_UNROLL
    for (int turn = -Shared::kStages; turn < int(loader_.turn()); ++turn) {
      const int looked_up = loader_.look_ahead();
      const Item item = turn < 0 ? Item{Item::kQueries, 0} : consume(output, turn);
      loader_.advance(looked_up);
      if (item.ends < 0) continue;
      store(output, item, loader_.turn(), factors(turn + 1));
      UNROLL
      for (float& x : output) x = 0;
    }
  }

 private:
  using Shared = Storage<Config>;
  using Stage = typename Shared::Stage;
  static constexpr int kSideSlabs = ceil_div(Shared::kLatentSlabs, 2), kChannels = kSideSlabs * kSlabChannels;
  using Output = float[kChannels / 2];

  DEVICE float2 factors(uint32_t turn) const {
    return storage_.factors[Shared::stage(turn)][Thread(turn).quad];
  }

  DEVICE Item consume(Output& output, uint32_t turn) {
    const uint32_t stage = Shared::stage(turn);
    storage_.weighed[stage].wait(turn / Shared::kStages % 2);
    const Item item{ptx::uniform(storage_.items[stage].ends), ptx::uniform(storage_.items[stage].slot)};
    if (item.ends != Item::kQueries) {
      const float2 shrink = factors(turn);
      if (__any_sync(ptx::kAllLanes, shrink.x != 1 || shrink.y != 1)) {
        UNROLL
        for (int i = 0; i < kChannels / 2; ++i) output[i] *= i / 2 % 2 ? shrink.y : shrink.x;
      }
      start_product(output, ptx::shared_address(&storage_.stages[stage]));
      loader_.publish(turn + 1);
      warpgroup::mma_wait(output);
    } else {
      loader_.publish(turn + 1);
    }
    storage_.pipeline.empty(turn).arrive_as_warp();
    return item;
  }

  // With an odd number of latent slabs, the right side also multiplies the last slab, and stores none of it.
  DEVICE void start_product(Output& output, uint32_t stage) const {
    using Values = SwizzledTile<kStepKeys, kChannels>;
    const warpgroup::Operand<Stage> weights(stage + Shared::kWeightsOffset);
    const warpgroup::Operand<Values, Inner::rows> values(stage + side_ * kSideSlabs * Stage::kSlabBytes);
    warpgroup::mma_AB<Config::kDtype>(output, weights, values, /*accumulate=*/true);
  }

  DEVICE void store(const Output& output, Item item, uint32_t turn, float2 factors) const {
    const int first_channel = side_ * kChannels;
    const int channels =
        Shared::kLatentSlabs % 2 ? lesser(Config::kLatentDim - first_channel, kChannels) : kChannels;
    const Thread thread(turn);
    store_rows<Config>(params_, item.ends, item.slot, storage_.share.first_row + thread.first_row,
                       thread.lane, output, factors, first_channel, channels);
  }

  const Params& params_;
  Shared& storage_;
  int side_;
  Loader<Config> loader_;
};

}  // namespace attngen::mla::hopper
