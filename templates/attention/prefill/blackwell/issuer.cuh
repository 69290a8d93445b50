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
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) multiply_keys(use_ + step, q_use);
      if (step == steps - 1) tcgen05::commit(loads_.q_pipeline.empty(q_use));
      if (step > 0) multiply_values(use_ + step - 1, /*accumulate=*/step > 1);
    }
    use_ += steps;
  }

 private:
  using Loads = hopper::Storage<Config>;
  static constexpr Dtype kDtype = Config::kIs8Bit ? Dtype::fp8 : Config::kDtype;
  static constexpr int kDepth = Config::kIs8Bit ? 32 : 16;  // of one instruction

  template <class Pipeline>
  DEVICE static void wait_for(Pipeline& pipeline, uint32_t use) {
    pipeline.wait_full(use);
    // Plain cp.async copies arrive by themselves, so their writer never gets to fence them.
    if constexpr (!Config::kUsesTma) ptx::fence_async_proxy();
  }

  DEVICE void multiply_keys(uint32_t use, uint32_t q_use) {
    const uint32_t q = ptx::shared_address(&loads_.q[loads_.q_pipeline.stage(q_use)]);
    const uint32_t k = ptx::shared_address(&loads_.k[loads_.k_pipeline.stage(use)]);
    wait_for(loads_.k_pipeline, use);
    storage_.scores.await_empty(use);
    UNROLL
    for (int part = 0; part < Config::kDimQk / kDepth; ++part) {
      tcgen05::multiply<Config::kIs8Bit>(storage_.scores_at(use),
                                         tcgen05::shared_operand(q + Loads::QBuffer::offset(0, 2 * part)),
                                         tcgen05::shared_operand(k + Loads::KBuffer::offset(0, 2 * part)),
                                         tcgen05::instruction(kDtype, Config::kKeys, false), part > 0);
    }
    tcgen05::commit(storage_.scores.full(use));
    tcgen05::commit(loads_.k_pipeline.empty(use));
  }

  DEVICE void multiply_values(uint32_t use, bool accumulate) {
    const uint32_t v = ptx::shared_address(&loads_.v[loads_.v_pipeline.stage(use)]);
    wait_for(loads_.v_pipeline, use);
    storage_.weights.await_full(use);
    UNROLL
    for (int part = 0; part < Config::kKeys / kDepth; ++part) {
      tcgen05::multiply<Config::kIs8Bit>(
          storage_.output_at(), storage_.weights_at(use) + 8 * part,
          tcgen05::shared_operand(v + Loads::VBuffer::offset(part * kDepth, 0), Loads::VBuffer::kSlabBytes),
          tcgen05::instruction(kDtype, Config::kDimV, true), accumulate || part > 0);
    }
    tcgen05::commit(storage_.weights.empty(use));
    tcgen05::commit(loads_.v_pipeline.empty(use));
  }

  Storage<Config>& storage_;
  Loads& loads_;
  uint32_t use_ = 0;  // of the tile's first step
};

}  // namespace attngen::prefill::blackwell
