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
  // Of `tokens` that start at `slot`, those that come before the cycle starts again.
  HOST_DEVICE constexpr int slots_in_a_row(int slot, int tokens) const {
    return cycle.value == 0 ? tokens : lesser(tokens, kept + cycle.value - slot);
  }
};

}  // namespace attngen
