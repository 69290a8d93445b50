// The widest access that a lane can make.
#pragma once

#include <cstdint>

namespace attngen {

constexpr int kWarpLanes = 32;

struct alignas(16) Chunk {
  static constexpr int kWords = 4;
  static constexpr int kChannels = 8;  // of a 16-bit dtype

  uint32_t words[kWords];
};

}  // namespace attngen
