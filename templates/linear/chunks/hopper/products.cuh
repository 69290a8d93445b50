// A chunk's products on wgmma.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks::hopper {

// They only start, as in device/products.cuh. An accumulator that is not cleared would count as holding the
// last chunk's values, and keep its registers all along.
template <class Config>
struct Products {
  template <int kSize, int kSlices>
  DEVICE static void ABt(float (&d)[kSize], const PackedBlock (&a)[kSlices], uint32_t b, bool accumulate) {
    using Tile = SwizzledTile<2 * kSize, kSlices * kSliceChannels>;
    if (!accumulate) clear(d);
    warpgroup::mma_ABt<Config::kDtype>(d, a, warpgroup::Operand<Tile>(b), accumulate);
  }
  template <int kSize>
  DEVICE static void AB(float (&d)[kSize], const PackedBlock (&a)[kBands], uint32_t b, bool accumulate) {
    using Tile = SwizzledTile<kChunkTokens, 2 * kSize>;
    if (!accumulate) clear(d);
    warpgroup::mma_AB<Config::kDtype>(d, a, warpgroup::Operand<Tile, Inner::rows>(b), accumulate);
  }
  DEVICE static void tokens_by_keys(float (&d)[kChunkTokens / 2], const Stage<Config>& stage, int tile) {
    using Operand = warpgroup::Operand<typename Stage<Config>::Keys>;
    clear(d);
    warpgroup::mma_ABt<Config::kDtype>(d, Operand(stage.address(tile)), Operand(stage.address(stage.kK)));
  }
  template <int kPending = 0, class D>
  DEVICE static void wait(D& d) {
    warpgroup::mma_wait<kPending>(d);
  }
};

}  // namespace attngen::linear::chunks::hopper
