// A lane's share of a state, and the recurrence on it: kFours groups of four channels, in each of kRows rows.
#pragma once

#include "linear/elements.cuh"
#include "linear/problem.h"

namespace attngen::linear::step {

DEVICE float4 fourfold(float x) { return {x, x, x, x}; }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 plus_scaled(float4 sum, float factor, float4 x) {
  return {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
          fmaf(factor, x.w, sum.w)};
}
DEVICE float plus_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// The rows of one head that a block or a warp has at a time.
struct Place {
  int request, head, first_row;

  DEVICE Place unhoisted(int count) const {
    const int zero = varying_zero(count);
    return {request + zero, head + zero, first_row + zero};
  }
};

// A token is anything whose `q(j)`, `k(j)` and `decay(j)` give the lane's channels of group j.
template <int kRows, int kFours>
class LaneRows {
 public:
  // One for each row.
  using Numbers = float[kRows];

  // Where they lie in a slot. The groups are 32 channels apart.
  struct Home {
    const Reals& pool;
    char* first_row;
    int first_four, channels;  // there are none from `channels` on
  };

  DEVICE void fill(float value) {
    for_each([&](float4& x, int, int) { x = fourfold(value); });
  }

  DEVICE void load(const Home& home) {
    const Real dtype = home.pool.dtype;
    if (dtype == Real::fp32)
      return for_each_in<float4>(home, [](float4& x, const float4& stored) { x = stored; });
    // All loads start before the first is widened.
    for_each_in<float2>(home, [](float4& x, const float2 bits) { x.x = bits.x, x.y = bits.y; });
    for_each(
        [&](float4& x, int, int) { x = unpack(dtype, bit_cast<uint32_t>(x.x), bit_cast<uint32_t>(x.y)); });
  }

  DEVICE void store(const Home& home) {
    const Real dtype = home.pool.dtype;
    if (dtype == Real::fp32)
      return for_each_in<float4>(home, [](const float4& x, float4& stored) { stored = x; });
    for_each_in<uint2>(home, [&](const float4& x, uint2& stored) {
      stored = {pack(dtype, x.x, x.y), pack(dtype, x.z, x.w)};
    });
  }

  // One pass gives the lane's parts of S k and S q, since S' q = S q + (k . q) u for the decayed S.
  // `find_u(u, s_k, s_q)` joins them with those of the lanes that share the rows.
  template <class Token, class FindU>
  DEVICE void advance(const Token& token, FindU find_u) {
    Numbers u, s_k = {}, s_q = {};
    decay(token);
    for_each([&](float4& x, int i, int j) {
      s_k[i] = plus_dot(s_k[i], x, token.k(j));
      s_q[i] = plus_dot(s_q[i], x, token.q(j));
    });
    find_u(u, s_k, s_q);
    add_outer(u, token);
  }

  // S = S diag(decay)
  template <class Token>
  DEVICE void decay(const Token& token) {
    for_each([&](float4& x, int, int j) { x = times(x, token.decay(j)); });
  }
  // S += u kᵀ
  template <class Token>
  DEVICE void add_outer(const Numbers& u, const Token& token) {
    for_each([&](float4& x, int i, int j) { x = plus_scaled(x, u[i], token.k(j)); });
  }

 private:
  template <class Visit>
  DEVICE void for_each(Visit visit) {
    UNROLL
    for (int j = 0; j < kFours; ++j) {
      UNROLL
      for (int i = 0; i < kRows; ++i) visit(values_[i][j], i, j);
    }
  }
  template <class Four, class Visit>
  DEVICE void for_each_in(const Home& home, Visit visit) {
    char* start = home.first_row + home.first_four * sizeof(Four);
    UNROLL
    for (int i = 0; i < kRows; ++i, start += home.pool.strides[2]) {
      UNROLL
      for (int j = 0; j < kFours; ++j) {
        if (4 * (home.first_four + 8 * j) < home.channels)
          visit(values_[i][j], reinterpret_cast<Four*>(start)[8 * j]);
      }
    }
  }

  float4 values_[kRows][kFours];
};

// Of one row, from its whole products with the decayed state.
struct RowResult {
  float u, out;

  DEVICE RowResult(const Problem& problem, float beta, float k_dot_q, float v, float s_k, float s_q)
      : u(beta * (problem.mixer == Mixer::mamba2 ? v : v - s_k)), out(s_q + k_dot_q * u) {}
};

}  // namespace attngen::linear::step
