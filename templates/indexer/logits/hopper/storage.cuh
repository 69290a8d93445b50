#pragma once

#include <type_traits>

#include "device/ptx/barriers.cuh"
#include "indexer/logits/panel.cuh"

namespace attngen::indexer::hopper {

constexpr int kConsumerWarps = kPanels * kPanelThreads / 32;

template <class Config>
struct Storage {
  static constexpr bool kIsFp4 = Config::kFormat == IndexFormat::fp4;
  static constexpr int kKeyBytes = bytes_of(Config::kFormat, kMaxChannels);
  static constexpr int kStepBytes = kStepKeys * kKeyBytes;

  // A consumer's own, between two meetings at its named barrier.
  std::conditional_t<kIsFp4, WideQueries, Fp8Queries> queries[kPanels];
  unsigned char keys[Config::kKeyStages][kStepBytes];  // swizzled if FP8
  uint32_t key_scales[Config::kKeyStages]
                     [2 * kStepKeys];  // spread, as a box starts at a multiple of 128 bytes
  float weights[kPanels][kPanelColumns];

  // Full: the loader announces a step's bytes.
  // Empty: every consumer warp arrives, whether or not the step was its own.
  ptx::Pipeline<Config::kKeyStages> steps;
  ptx::Mbarrier logits_written;  // every consumer warp arrives, after its last

  DEVICE void init() {
    steps.init(1, kConsumerWarps);
    logits_written.init(kConsumerWarps);
    ptx::fence_barrier_init();
  }
};

}  // namespace attngen::indexer::hopper
