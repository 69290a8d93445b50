#pragma once

namespace attngen {

// The bytes of a CUtensorMap, so that kernels need not parse cuda.h.
struct alignas(64) TensorMap {
  unsigned char bytes[128];
};

}  // namespace attngen
