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

class HeadGates {
 public:
  DEVICE HeadGates(const Gates& gates, int head) : gates_(gates), head_(head), rate_(load(gates.rate, head)) {
    rate_ = gates.form == GateForm::mamba2 ? -rate_ : expf(rate_);
  }

  DEVICE float bias(int channel) const { return load(gates_.bias, head_, channel); }

  // In place, of the delta rule's raw gates with their biases.
  template <int kCount>
  DEVICE void to_log_decays(float (&x)[kCount]) const {
    const auto apply = [&](auto function) {
      UNROLL
      for (float& value : x) value = floored(function(value));
    };
    if (gates_.form == GateForm::softplus) {
      apply([&](float value) { return -kLog2E * rate_ * softplus(value); });
    } else if (gates_.form == GateForm::bounded) {
      apply([&](float value) { return kLog2E * gates_.lower_bound * sigmoid(rate_ * value); });
    } else {
      apply([&](float value) { return kLog2E * value; });
    }
  }

  // Of a gate with channels, only `beta` counts.
  DEVICE TokenGates of_token(int request, int row) const {
    float x[1] = {load(gates_.gate, request, row, head_) + bias(0)};
    const float beta = load(gates_.beta, request, row, head_);
    if (gates_.form == GateForm::mamba2) {
      float step = gates_.skips_softplus ? x[0] : softplus(x[0]);
      step = step < gates_.least_step ? gates_.least_step : step > gates_.most_step ? gates_.most_step : step;
      return {floored(-kLog2E * rate_ * step), step};
    }
    to_log_decays(x);
    return {x[0], gates_.beta_factor ? gates_.beta_factor * sigmoid(beta) : beta};
  }

 private:
  const Gates& gates_;
  int head_;
  float rate_;
};

}  // namespace attngen::linear
