// A block's rows of a state, in registers. Eight lanes share 128 channels of a row, four at a time.
#pragma once

#include "linear/step/tokens.cuh"

namespace attngen::linear::step {

class State {
 public:
  // What a token gives one row. The first kLaneRows lanes of those that share rows each get one.
  struct Result {
    int row;  // of the state, or -1
    float v, u, out;
  };

  DEVICE State(const Problem& problem, Place place)
      : problem_(problem), place_(place), lanes_(lanes_per_row(problem.key_dim)) {}

  DEVICE void fill(float value) {
    for_each([&](float4& x, int, int) { x = {value, value, value, value}; });
  }

  DEVICE void load(const Reals& pool, int slot) {
    fill(0);
    if (slot == kNoSlot) return;
    if (pool.dtype == Real::fp32)
      return for_each_in<float4>(pool, slot, [](float4& x, const float4& stored) { x = stored; });
    // All loads start before the first is widened.
    for_each_in<float2>(pool, slot, [](float4& x, const float2 bits) { x.x = bits.x, x.y = bits.y; });
    for_each([&](float4& x, int, int) {
      x = unpack(pool.dtype, bit_cast<uint32_t>(x.x), bit_cast<uint32_t>(x.y));
    });
  }

  DEVICE void store(int slot) {
    const Reals& pool = problem_.state;
    if (slot == kNoSlot) return;
    if (pool.dtype == Real::fp32) {
      for_each_in<float4>(pool, slot, [&](const float4& x, float4& stored) { stored = x; });
    } else {
      for_each_in<uint2>(pool, slot, [&](const float4& x, uint2& stored) {
        stored = {pack(pool.dtype, x.x, x.y), pack(pool.dtype, x.z, x.w)};
      });
    }
  }

  // One pass serves both products, since S' q = S q + (k . q) u for the decayed S.
  DEVICE Result advance(const Token& token) {
    // S = S diag(decay);  S k;  S q
    float s_k[kLaneRows] = {}, s_q[kLaneRows] = {}, u[kLaneRows];
    decay(token);
    for_each([&](float4& x, int i, int j) {
      s_k[i] = plus_dot(s_k[i], x, four_of(token.k, j));
      s_q[i] = plus_dot(s_q[i], x, four_of(token.q, j));
    });
    // u = beta (v - S k)
    Result result{has_rows() && row_lane() < kLaneRows ? place_.first_row + row(row_lane()) : -1, 0, 0, 0};
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float v = token.v[row(i)], recalled = row_sum(s_k[i]);
      u[i] = token.beta * (problem_.mixer == Mixer::mamba2 ? v : v - recalled);
      const float out = row_sum(s_q[i]) + token.k_dot_q * u[i];
      // Sums, since selections would become an array in local memory.
      const auto own = [&](float x) { return row_lane() == i ? x : 0; };
      result.v += own(v), result.u += own(u[i]), result.out += own(out);
    }
    add_outer(u, token);
    return result;
  }

  DEVICE void replay(const Token& logged) {
    float u[kLaneRows];
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) u[i] = logged.v[row(i)];
    decay(logged);
    add_outer(u, logged);
  }

 private:
  static constexpr int kFours = kLaneChannels / 4;

  DEVICE int row_lane() const { return threadIdx.x & (lanes_ - 1); }
  DEVICE int row(int i) const { return (lanes_ == 8 ? threadIdx.x / 8 : threadIdx.x / 16) * kLaneRows + i; }
  // value_dim is a multiple of kLaneRows, so a lane has all its rows or none.
  DEVICE bool has_rows() const { return place_.first_row + row(0) < problem_.value_dim; }
  DEVICE int four(int j) const { return row_lane() / 8 * 8 * kFours + row_lane() % 8 + 8 * j; }
  DEVICE float4 four_of(const Channels* channels, int j) const {
    return reinterpret_cast<const float4*>(channels)[four(j)];
  }

  DEVICE static float plus_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
  }
  DEVICE float row_sum(float x) const {
    x = sum_of_lanes<8>(x);
    return lanes_ == 8 ? x : x + __shfl_xor_sync(ptx::kAllLanes, x, 8);
  }

  DEVICE void decay(const Token& token) {
    for_each([&](float4& x, int, int j) {
      const float4 by = four_of(token.decay, j);
      x = {x.x * by.x, x.y * by.y, x.z * by.z, x.w * by.w};
    });
  }
  // S += u kᵀ
  DEVICE void add_outer(const float (&u)[kLaneRows], const Token& token) {
    for_each([&](float4& x, int i, int j) {
      const float4 k = four_of(token.k, j);
      x = {fmaf(u[i], k.x, x.x), fmaf(u[i], k.y, x.y), fmaf(u[i], k.z, x.z), fmaf(u[i], k.w, x.w)};
    });
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) {
    UNROLL
    for (int j = 0; j < kFours; ++j) {
      UNROLL
      for (int i = 0; i < kLaneRows; ++i) visit(values_[i][j], i, j);
    }
  }
  template <class Four, class Visit>
  DEVICE void for_each_in(const Reals& pool, int slot, Visit visit) {
    if (!has_rows()) return;
    const Place place = place_.unhoisted(slot);
    char* start = pool.address(slot, place.head, place.first_row + row(0)) + four(0) * sizeof(Four);
    UNROLL
    for (int i = 0; i < kLaneRows; ++i, start += pool.strides[2]) {
      UNROLL
      for (int j = 0; j < kFours; ++j) {
        if (4 * four(j) < problem_.key_dim) visit(values_[i][j], reinterpret_cast<Four*>(start)[8 * j]);
      }
    }
  }

  const Problem& problem_;
  Place place_;
  int lanes_;
  float4 values_[kLaneRows][kFours];
};

}  // namespace attngen::linear::step
