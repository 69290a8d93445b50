#pragma once

#include "warp_model.h"

inline const uint4 threadIdx = {};

namespace attngen::ptx {

inline int lane() { return model::lane; }

inline int broadcast(int value, int source) {
  model::exchange(value, [&](const int* values) { value = values[source]; });
  return value;
}

}  // namespace attngen::ptx
