// The warp that starts every matrix product.
#pragma once

#include "attention/prefill/blackwell/storage.cuh"

namespace attngen::prefill::blackwell {

template <class Config>
class Issuer {
 public:
  DEVICE explicit Issuer(Storage<Config>& storage) : storage_(storage), loads_(storage.loads) {}

  DEVICE void attend(const Tile& tile, uint32_t q_use) {
    const int steps = ptx::uniform(tile.keys.steps);
    NO_UNROLL
    for (int step = 0; step <= steps; ++step) attend_step(step, steps, q_use);
    use_ += steps;
  }

 private:
  using Loads = hopper::Storage<Config>;

  // The next scores are started first, so that they are computed during the softmax. Hence there is one call
  // more than there are steps.
  DEVICE void attend_step(int step, int steps, uint32_t q_use) {
    if (step < steps) {  // S = Q Kᵀ
      const uint32_t use = use_ + step, q = loads_.q_address(q_use), k = loads_.k_address(use);
      Loads::wait_for(loads_.k_pipeline, use);
      storage_.scores.await_empty(use);
      tcgen05::mma_ABt<Config::kInputDtype, typename Loads::QBuffer, typename Loads::KBuffer>(
          storage_.scores_at(use), q, k);
      tcgen05::commit(storage_.scores.full(use));
      tcgen05::commit(loads_.k_pipeline.empty(use));
    }
    if (step == steps - 1) tcgen05::commit(loads_.q_pipeline.empty(q_use));
    if (step > 0) {  // O += P V, of the step before
      const uint32_t use = use_ + step - 1, v = loads_.v_address(use);
      Loads::wait_for(loads_.v_pipeline, use);
      storage_.weights.await_full(use);
      tcgen05::mma_AB<Config::kInputDtype, typename Loads::VBuffer>(
          storage_.output_at(), storage_.weights_at(use), v, /*accumulate=*/step > 1);
      tcgen05::commit(storage_.weights.empty(use));
      tcgen05::commit(loads_.v_pipeline.empty(use));
    }
  }

  Storage<Config>& storage_;
  Loads& loads_;
  uint32_t use_ = 0;  // of the tile's first step
};

}  // namespace attngen::prefill::blackwell
