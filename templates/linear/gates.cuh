// From raw gates to those of the recurrence. A decay is held as its logarithm to base 2.
#pragma once

#include "linear/elements.cuh"
#include "linear/problem.h"

namespace attngen::linear {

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

// What a head's tokens share.
struct HeadGates {
  float rate, bias;

  // From `rate` and `bias` as they are stored.
  DEVICE static HeadGates of(const Gates& gates, float rate, float bias) {
    return {gates.form == GateForm::mamba2 ? -rate : expf(rate), bias};
  }
};

DEVICE float activated_beta(const Gates& gates, float beta) {
  return gates.beta_factor ? gates.beta_factor * sigmoid(beta) : beta;
}

// Not for a gate with channels.
DEVICE TokenGates activated(const Gates& gates, HeadGates head, float gate, float beta) {
  float x[1] = {gate + head.bias};
  if (gates.form == GateForm::mamba2) {
    float step = gates.skips_softplus ? x[0] : softplus(x[0]);
    step = step < gates.least_step ? gates.least_step : step > gates.most_step ? gates.most_step : step;
    return {floored(-kLog2E * head.rate * step), step};
  }
  to_log_decays(x, gates, head.rate);
  return {x[0], activated_beta(gates, beta)};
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

  DEVICE float rate() const { return head().rate; }
  DEVICE float beta() const { return activated_beta(gates_, beta_.value()); }
  // Of a gate with channels, only `beta` counts.
  DEVICE TokenGates activated() const {
    return linear::activated(gates_, head(), gate_.value(), beta_.value());
  }

 private:
  DEVICE HeadGates head() const { return HeadGates::of(gates_, rate_.value(), bias_.value()); }

  const Gates& gates_;
  Fetched rate_, bias_, gate_, beta_;
};

}  // namespace attngen::linear
