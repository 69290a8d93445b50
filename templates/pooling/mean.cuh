// The gated mean of a group's entries. They are taken in batches that go by their place in the group, so its
// bits do not depend on which of them come from the state.
#pragma once

#include "device/ptx/numbers.cuh"
#include "pooling/problem.h"

namespace attngen::pooling {

// Four channels as they are stored. 16-bit ones take the first two words.
DEVICE uint4 read_quad(const char* row, int channel, Element element) {
  if (element == Element::fp32) return *reinterpret_cast<const uint4*>(row + 4 * channel);
  const uint2 pairs = *reinterpret_cast<const uint2*>(row + 2 * channel);
  return {pairs.x, pairs.y};
}

template <Dtype kDtype>
DEVICE float4 widen(uint2 pairs) {
  const float2 low = ptx::unpack<kDtype>(pairs.x), high = ptx::unpack<kDtype>(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

DEVICE float4 widen(uint4 quad, Element element) {
  return element == Element::fp32   ? bit_cast<float4>(quad)
         : element == Element::fp16 ? widen<Dtype::fp16>({quad.x, quad.y})
                                    : widen<Dtype::bf16>({quad.x, quad.y});
}

// Zeros, if there is none.
DEVICE float4 read_bias(const Problem& problem, int place, int channel) {
  return problem.gate_bias.data
             ? __ldg(reinterpret_cast<const float4*>(problem.gate_bias.at(0, place, 0) + 4 * channel))
             : float4{};
}

DEVICE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The sums of exp(gate - max), and of that times the value.
struct Mean {
  float max = -FLT_MAX, weight = 0, sum = 0;

  DEVICE float result() const { return sum * ptx::rounded_reciprocal(weight); }

  DEVICE void take(const float (&values)[kBatchEntries], const float (&gates)[kBatchEntries]) {
    float new_max = max;
    UNROLL
    for (const float gate : gates) new_max = fmaxf(new_max, gate);
    const float fading = exp(max - new_max);
    *this = {new_max, __fmul_rn(weight, fading), __fmul_rn(sum, fading)};
    UNROLL
    for (int i = 0; i < kBatchEntries; ++i) {
      const float own = exp(gates[i] - max);
      weight += own;
      sum = fmaf(own, values[i], sum);
    }
  }

  DEVICE void join(const Mean& other) {
    const float new_max = fmaxf(max, other.max), own = exp(max - new_max), theirs = exp(other.max - new_max);
    *this = {new_max, fmaf(weight, own, __fmul_rn(other.weight, theirs)),
             fmaf(sum, own, __fmul_rn(other.sum, theirs))};
  }

  DEVICE static float exp(float x) { return ptx::exp2(x * 1.44269504f); }
};

struct alignas(16) QuadMean {
  Mean channels[kQuadChannels];

  DEVICE void take(const float4 (&v)[kBatchEntries], const float4 (&g)[kBatchEntries]) {
    channels[0].take({v[0].x, v[1].x, v[2].x, v[3].x}, {g[0].x, g[1].x, g[2].x, g[3].x});
    channels[1].take({v[0].y, v[1].y, v[2].y, v[3].y}, {g[0].y, g[1].y, g[2].y, g[3].y});
    channels[2].take({v[0].z, v[1].z, v[2].z, v[3].z}, {g[0].z, g[1].z, g[2].z, g[3].z});
    channels[3].take({v[0].w, v[1].w, v[2].w, v[3].w}, {g[0].w, g[1].w, g[2].w, g[3].w});
  }
  DEVICE float4 result() const {
    return {channels[0].result(), channels[1].result(), channels[2].result(), channels[3].result()};
  }
};

}  // namespace attngen::pooling
