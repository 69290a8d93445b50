// From raw gates to those of the recurrence. A decay is held as its logarithm to base 2.
#pragma once

#include "linear/elements.cuh"
#include "linear/problem.h"

namespace attngen::linear {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

// Slow heads live where 1 + e loses e's digits, so a series takes over there.
DEVICE float softplus(float x) {
  const float e = ptx::exp2(-kLog2E * fabsf(x));
  const float series = e * (1 - e * (1 / 2.f - e * (1 / 3.f - e / 4)));
  return fmaxf(x, 0) + (e < 1 / 32.f ? series : kLn2 * ptx::log2(1 + e));
}

// A state is multiplied by this thousands of times, so near 1 it must round without a bias.
DEVICE float decay_of(float log_decay) {
  const float y = kLn2 * log_decay;
  return fabsf(y) < 1 / 64.f ? 1 + y * (1 + y * (1 / 2.f + y * (1 / 6.f))) : ptx::exp2(log_decay);
}

// Lower ones decay as wholly, but would swamp the differences of their sums. A NaN stays.
DEVICE float floored(float log_decay) { return log_decay < -64 ? -64 : log_decay; }

struct TokenGates {
  float log_decay, beta;
};

// In place, of the delta rule's raw gates with their biases.
template <int kCount>
DEVICE void to_log_decays(float (&x)[kCount], const Gates& gates, float rate) {
  const auto apply = [&](auto function) {
    UNROLL
    for (float& value : x) value = floored(function(value));
  };
  if (gates.form == GateForm::softplus) {
    apply([&](float value) { return -kLog2E * rate * softplus(value); });
  } else if (gates.form == GateForm::bounded) {
    apply([&](float value) { return kLog2E * gates.lower_bound * sigmoid(rate * value); });
  } else {
    apply([&](float value) { return kLog2E * value; });
  }
}

// A head's parameters and one token's gates, on their way from memory.
class FetchedGates {
 public:
  DEVICE FetchedGates(const Gates& gates, int request, int row, int head, bool exists)
      : gates_(gates),
        rate_(gates.rate, true, head),
        bias_(gates.bias, true, head),
        gate_(gates.gate, exists, request, row, head),
        beta_(gates.beta, exists, request, row, head) {}

  DEVICE float rate() const { return gates_.form == GateForm::mamba2 ? -rate_.value() : expf(rate_.value()); }
  DEVICE float beta() const {
    return gates_.beta_factor ? gates_.beta_factor * sigmoid(beta_.value()) : beta_.value();
  }

  // Of a gate with channels, only `beta` counts.
  DEVICE TokenGates activated() const {
    float x[1] = {gate_.value() + bias_.value()};
    if (gates_.form == GateForm::mamba2) {
      float step = gates_.skips_softplus ? x[0] : softplus(x[0]);
      step = step < gates_.least_step ? gates_.least_step : step > gates_.most_step ? gates_.most_step : step;
      return {floored(-kLog2E * rate() * step), step};
    }
    to_log_decays(x, gates_, rate());
    return {x[0], beta()};
  }

 private:
  const Gates& gates_;
  Fetched rate_, bias_, gate_, beta_;
};

}  // namespace attngen::linear
