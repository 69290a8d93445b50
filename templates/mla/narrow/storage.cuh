// The shared memory of the narrow kernel.
#pragma once

#include "mla/params.h"

namespace attngen::mla::narrow {

constexpr int kWarps = kThreads / 32;
constexpr int kStageKeys = 16, kStages = kStepKeys / kStageKeys;

// Where a stage has the parts of a row, which it holds as they are stored.
template <class Config>
struct RowLayout {
  static constexpr bool kIsV3 = Config::kKvDtype == KvDtype::packed,
                        kIsV4 = Config::kKvDtype == KvDtype::packed_v4;
  static constexpr int kFp8Channels =
      kIsV4 ? V4Rows::kMixedFp8Channels : kPackedLatent;  // the others are bf16
  static constexpr int kScalesOffset = kIsV4 ? 2 * V4Rows::kChannels - kFp8Channels : kPackedLatent;
};

// One barrier for each stage guards all of it. Before that the warps read the stage, write their scores, and
// wait for their copies into the next stage. After it they read the scores, and refill the stage.
struct Storage {
  using Stage = unsigned char[kStageKeys][704];  // a quad reads 64 bytes of a row, so two rows fill the banks

  alignas(128) Stage stages[kStages];
  float4 scores[2][kWarps][kStageKeys / 8][32];  // over each warp's channels
  bool present[kStages][kStageKeys];
};

}  // namespace attngen::mla::narrow
