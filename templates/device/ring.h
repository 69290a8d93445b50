#pragma once

#include "device/arithmetic.h"

namespace attngen {

// A bounded cache: the first `kept` tokens stay, and later ones cycle through the remaining slots.
struct Ring {
  int kept;
  Divisor cycle;  // a value of 0: the cache is not bounded

  HOST_DEVICE constexpr int slot(int token) const {
    return cycle.value == 0 || token < kept ? token : kept + cycle.remainder(token - kept);
  }
};

}  // namespace attngen
