// A block's rows of a state, in registers. Eight lanes share 128 channels of a row, four at a time.
#pragma once

#include "linear/step/lane_rows.cuh"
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

  DEVICE void fill(float value) { rows_.fill(value); }

  DEVICE void load(const Reals& pool, int slot) {
    fill(0);
    if (slot != kNoSlot && has_rows()) rows_.load(home_in(pool, slot));
  }

  DEVICE void store(const Reals& pool, int slot) {
    if (slot != kNoSlot && has_rows()) rows_.store(home_in(pool, slot));
  }
  DEVICE void store(int slot) { store(problem_.state, slot); }

  DEVICE Result advance(const Token& token) {
    Result result{has_rows() && row_lane() < kLaneRows ? place_.first_row + row(row_lane()) : -1, 0, 0, 0};
    rows_.advance(LaneToken{token, first_four()}, [&](auto& u, const auto& s_k, const auto& s_q) {
      UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        const float v = token.v[row(i)];
        const RowResult found(problem_, token.beta, token.k_dot_q, v, row_sum(s_k[i]), row_sum(s_q[i]));
        u[i] = found.u;
        // Sums, since selections would become an array in local memory.
        const auto own = [&](float x) { return row_lane() == i ? x : 0; };
        result.v += own(v), result.u += own(found.u), result.out += own(found.out);
      }
    });
    return result;
  }

  DEVICE void replay(const Token& logged) {
    Rows::Numbers u;
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) u[i] = logged.v[row(i)];
    const LaneToken token{logged, first_four()};
    rows_.decay(token);
    rows_.add_outer(u, token);
  }

 private:
  static constexpr int kFours = kLaneChannels / 4;
  using Rows = LaneRows<kLaneRows, kFours>;

  struct LaneToken {
    const Token& token;
    int first_four;

    DEVICE float4 q(int j) const { return four_of(token.q, j); }
    DEVICE float4 k(int j) const { return four_of(token.k, j); }
    DEVICE float4 decay(int j) const { return four_of(token.decay, j); }
    DEVICE float4 four_of(const Channels* channels, int j) const {
      return reinterpret_cast<const float4*>(channels)[first_four + 8 * j];
    }
  };

  DEVICE int row_lane() const { return threadIdx.x & (lanes_ - 1); }
  DEVICE int row(int i) const { return (lanes_ == 8 ? threadIdx.x / 8 : threadIdx.x / 16) * kLaneRows + i; }
  // value_dim is a multiple of kLaneRows, so a lane has all its rows or none.
  DEVICE bool has_rows() const { return place_.first_row + row(0) < problem_.value_dim; }
  DEVICE int first_four() const { return row_lane() / 8 * 8 * kFours + row_lane() % 8; }

  DEVICE Rows::Home home_in(const Reals& pool, int slot) const {
    const Place place = place_.unhoisted(slot);
    return {pool, pool.address(slot, place.head, place.first_row + row(0)), first_four(), problem_.key_dim};
  }

  DEVICE float row_sum(float x) const {
    x = sum_of_lanes<8>(x);
    return lanes_ == 8 ? x : x + __shfl_xor_sync(ptx::kAllLanes, x, 8);
  }

  const Problem& problem_;
  Place place_;
  int lanes_;
  Rows rows_;
};

}  // namespace attngen::linear::step
