// Loads K and V for both blocks of a relay. One warp takes the pieces of K, and one each half of V, so that
// none waits for another's stage. Each block asks for half of every piece.
#pragma once

#include "attention/prefill/hopper/loaders.cuh"
#include "device/ptx/multicast.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class RelayLoader {
 public:
  DEVICE RelayLoader(const Params& params, Storage<Config>& storage) : params_(params), storage_(storage) {}

  DEVICE void load_round(Step<Config> keys, Step<Config>) {
    if (!keys.exists()) return;
    const int warp = ptx::uniform(threadIdx.x / 32);
    if (warp == 0) {
      NO_UNROLL
      for (int piece = 0; piece < storage_.kKeyPieces; ++piece)
        load(params_.k, storage_.k, storage_.k_pipeline, storage_.kKeyPieces * steps_ + piece, piece, keys);
    } else {
      load(params_.v, storage_.v, storage_.v_pipeline, 2 * steps_ + warp - 1, warp - 1, keys);
    }
    ++steps_;
  }

  DEVICE void end() {}

 private:
  template <class Buffer, class Pipeline>
  DEVICE void load(const KeyMap& keys, Buffer* buffers, Pipeline& pipeline, uint32_t use, int piece,
                   Step<Config> step) const {
    constexpr uint16_t kBothBlocks = 0b11;
    const auto copy = [&](uint32_t start, KeyMap::Box box, int outer) {
      UNROLL
      for (int pair = 0; pair < Buffer::kSlabs / 2; ++pair) {
        const int slab = 2 * pair + blockIdx.x % 2,
                  channel = piece * Buffer::kChannels + slab * kSlabChannels;
        ptx::tma_multicast(start + slab * Buffer::kSlabBytes, keys.map,
                           {channel, box.row, box.inner, outer, box.rewind}, pipeline.full(use), kBothBlocks,
                           ptx::Eviction::last);
      }
    };
    fill_by_tma(params_.problem, keys, buffers, pipeline, use, step, /*keys_before=*/0, copy);
  }

  const Params& params_;
  Storage<Config>& storage_;
  uint32_t steps_ = 0;
};

}  // namespace attngen::prefill::hopper
