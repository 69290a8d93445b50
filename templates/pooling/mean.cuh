// The gated mean of a group's entries. They are taken one by one, so its bits do not depend on which of them
// come from the state.
#pragma once

#include <type_traits>

#include "device/ptx/numbers.cuh"
#include "pooling/problem.h"

namespace attngen::pooling {

// Four channels as they are stored.
template <Element kElement>
struct Quad {
  using Bits = std::conditional_t<kElement == Element::fp32, float4, uint2>;
  Bits bits;

  DEVICE static Quad in(const char* row, int channel) {
    return {reinterpret_cast<const Bits*>(row)[channel / kQuadChannels]};
  }

  DEVICE float4 wide() const {
    if constexpr (kElement == Element::fp32) {
      return bits;
    } else {
      constexpr Dtype kDtype = kElement == Element::fp16 ? Dtype::fp16 : Dtype::bf16;
      const float2 low = ptx::unpack<kDtype>(bits.x), high = ptx::unpack<kDtype>(bits.y);
      return {low.x, low.y, high.x, high.y};
    }
  }
};

DEVICE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The sums of exp(gate - max), and of that times the value.
struct Mean {
  float max = -FLT_MAX, weight = 0, sum = 0;

  DEVICE void join(const Mean& other) {
    constexpr float kLog2E = 1.44269504f;
    const float lesser_weight = ptx::exp2(-fabsf(other.max - max) * kLog2E);
    const bool leads = other.max > max;
    const float own = leads ? lesser_weight : 1.f, theirs = leads ? 1.f : lesser_weight;
    *this = {leads ? other.max : max, fmaf(weight, own, __fmul_rn(other.weight, theirs)),
             fmaf(sum, own, __fmul_rn(other.sum, theirs))};
  }
};

struct alignas(16) QuadMean {
  Mean channels[kQuadChannels];

  DEVICE void take(float4 values, float4 gates) {
    join({{{gates.x, 1, values.x}, {gates.y, 1, values.y}, {gates.z, 1, values.z}, {gates.w, 1, values.w}}});
  }
  DEVICE void join(const QuadMean& other) {
    UNROLL
    for (int i = 0; i < kQuadChannels; ++i) channels[i].join(other.channels[i]);
  }
  DEVICE float4 result() const {
    const auto of = [&](int i) { return channels[i].sum / channels[i].weight; };
    return {of(0), of(1), of(2), of(3)};
  }
};

// Where a token's channels are.
struct Entry {
  const char *values, *gates, *bias;
  int channel;
};

// `find(position)` gives the Entry of each token from `begin` to `end`.
template <Element kElement, class Find>
DEVICE void take_tokens(QuadMean& mean, int begin, int end, bool has_gates, bool has_bias, Find find) {
  constexpr int kAtOnce = kElement == Element::fp32 ? 2 : 4;  // whose loads are in flight together
  NO_UNROLL
  for (int left = end - begin; left > 0; left -= kAtOnce) {
    Quad<kElement> values[kAtOnce], gates[kAtOnce] = {};
    Quad<Element::fp32> bias[kAtOnce] = {};
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const Entry entry = find(end - greater(left - i, 1));
      values[i] = values[i].in(entry.values, entry.channel);
      if (has_gates) gates[i] = gates[i].in(entry.gates, entry.channel);
      if (has_bias) bias[i] = bias[i].in(entry.bias, entry.channel);
    }
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < left) mean.take(values[i].wide(), plus(gates[i].wide(), bias[i].wide()));
    }
  }
}

}  // namespace attngen::pooling
