// A call whose shapes give each request one token. Its time is that of moving the states, and of the path
// from a launch to its first load, so this is one short run of code in which no warp waits for another. A
// warp has kDecodeRows rows of a state, and a lane four channels of each.
#pragma once

#include "linear/gates.cuh"
#include "linear/lane_sums.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step::decode {

constexpr int kRowLanes = kWarpLanes / kDecodeRows;  // that get one row's results

using Rows = float4[kDecodeRows];

DEVICE float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 fourfold(float x) { return {x, x, x, x}; }

struct Place {
  int request, head, first_row;

  DEVICE int row() const { return first_row + ptx::lane() / kRowLanes; }
  DEVICE int channel() const { return 4 * ptx::lane(); }
};

struct Token {
  float4 q, k, decay;
  float v, beta, k_dot_q;
};

class FetchedToken {
 public:
  DEVICE FetchedToken(const Problem& problem, Place place)
      : problem_(problem), gates_(problem.gates, place.request, 0, place.head, true) {
    const int key_head = problem.group.quotient(place.head), channel = place.channel();
    const bool exists = channel < problem.key_dim;
    const Real dtype = problem.dtype == Real::fp16 ? Real::fp16 : Real::bf16;
    q_ = {dtype, problem.q.at(place.request, 0, key_head) + 2 * channel, exists};
    k_ = {dtype, problem.k.at(place.request, 0, key_head) + 2 * channel, exists};
    v_ = {dtype, problem.v.at(place.request, 0, place.head) + 2 * place.row(), true};
    if (problem.mixer != Mixer::kda) return;
    const Reals& gate = problem.gates.gate;
    channel_gates_ = {gate.dtype, gate.address(place.request, 0, place.head, channel), exists};
    UNROLL
    for (int i = 0; i < 4; ++i) biases_[i] = {problem.gates.bias, exists, place.head, channel + i};
  }

  DEVICE Token token() const {
    const float4 q = q_.values(), k = k_.values();
    const float q_squares = sum_of_lanes(dot(q, q)), k_squares = sum_of_lanes(dot(k, k));
    const float q_scale = problem_.scale * (problem_.normalises ? rsqrtf(q_squares + kNormEpsilon) : 1);
    const float k_scale = problem_.normalises ? rsqrtf(k_squares + kNormEpsilon) : 1;
    Token token{times(q, fourfold(q_scale)), times(k, fourfold(k_scale)), {}, v_.value()};
    token.k_dot_q = sum_of_lanes(dot(k, q)) * k_scale * q_scale;
    if (problem_.mixer == Mixer::kda) {
      token.decay = channel_decays(), token.beta = gates_.beta();
    } else {
      const TokenGates gates = gates_.activated();
      token.decay = fourfold(decay_of(gates.log_decay)), token.beta = gates.beta;
    }
    return token;
  }

 private:
  DEVICE float4 channel_decays() const {
    const float4 raw = channel_gates_.values();
    float x[4] = {raw.x, raw.y, raw.z, raw.w};
    UNROLL
    for (int i = 0; i < 4; ++i) x[i] += biases_[i].value();
    to_log_decays(x, problem_.gates, gates_.rate());
    return {decay_of(x[0]), decay_of(x[1]), decay_of(x[2]), decay_of(x[3])};
  }

  const Problem& problem_;
  FetchedGates gates_;
  FetchedFour q_, k_, channel_gates_;
  Fetched v_, biases_[4];
};

template <class Four, class Visit>
DEVICE void for_each_row(Rows& rows, const Reals& pool, int slot, Place place, Visit visit) {
  char* const first = pool.address(slot, place.head, place.first_row) + ptx::lane() * sizeof(Four);
  UNROLL
  for (int i = 0; i < kDecodeRows; ++i) visit(rows[i], *reinterpret_cast<Four*>(first + i * pool.strides[2]));
}

DEVICE void load_rows(Rows& rows, const Reals& pool, int slot, Place place) {
  if (pool.dtype == Real::fp32)
    return for_each_row<float4>(rows, pool, slot, place, [](float4& row, float4 stored) { row = stored; });
  for_each_row<uint2>(rows, pool, slot, place,
                      [&](float4& row, uint2 stored) { row = unpack(pool.dtype, stored.x, stored.y); });
}

DEVICE void store_rows(Rows& rows, const Reals& pool, int slot, Place place) {
  if (pool.dtype == Real::fp32)
    return for_each_row<float4>(rows, pool, slot, place, [](float4 row, float4& stored) { stored = row; });
  for_each_row<uint2>(rows, pool, slot, place, [&](float4 row, uint2& stored) {
    stored = {pack(pool.dtype, row.x, row.y), pack(pool.dtype, row.z, row.w)};
  });
}

// The product with the lane's own row.
DEVICE float row_times(const Rows& rows, float4 vector) {
  float sums[kDecodeRows];
  UNROLL
  for (int i = 0; i < kDecodeRows; ++i) sums[i] = dot(rows[i], vector);
  return sum_of_lanes<kRowLanes>(scattered_sum(sums));
}

// Gives the lane's row of the result, as State::advance does.
DEVICE float advance(Rows& rows, const Token& token, bool subtracts) {
  // S = S diag(decay);  S k;  S q
  UNROLL
  for (float4& row : rows) row = times(row, token.decay);
  const float s_k = row_times(rows, token.k), s_q = row_times(rows, token.q);
  // u = beta (v - S k);  S += u kᵀ
  const float own_u = token.beta * (subtracts ? token.v - s_k : token.v);
  UNROLL
  for (int i = 0; i < kDecodeRows; ++i) {
    const float u = __shfl_sync(ptx::kAllLanes, own_u, i * kRowLanes);
    const float4 row = rows[i], k = token.k;
    rows[i] = {fmaf(u, k.x, row.x), fmaf(u, k.y, row.y), fmaf(u, k.z, row.z), fmaf(u, k.w, row.w)};
  }
  return s_q + token.k_dot_q * own_u;
}

// With what the host has ruled out as constants, so that its code is left out.
DEVICE Batch of_single_tokens(Batch batch) {
  batch.offsets.data = batch.draft_slots.data = nullptr;
  batch.tokens = 1, batch.checkpoints = 0;
  return batch;
}

DEVICE void run(const Params& params) {
  const Problem& problem = params.problem;
  const int request_head = params.row_blocks.quotient(blockIdx.x);
  const int warp = params.row_blocks.remainder(blockIdx.x) * kWarps + threadIdx.x / kWarpLanes;
  const Place place{params.heads.quotient(request_head), params.heads.remainder(request_head),
                    warp * kDecodeRows};
  if (place.first_row >= problem.value_dim) return;

  const FetchedToken fetched(problem, place);
  const Batch batch = of_single_tokens(problem.batch);
  const Request request(batch, place.request, params.alarm);
  const bool has_channels = place.channel() < problem.key_dim;
  Rows rows = {};
  if (has_channels && !request.is_bad && request.read_slot != kNoSlot)
    load_rows(rows, problem.source, request.read_slot, place);

  float out = 0;
  int slot = request.write_slot;
  if (request.is_bad) {
    out = bit_cast<float>(~0u), slot = batch.state_is_result() ? place.request : kNoSlot;
    UNROLL
    for (float4& row : rows) row = fourfold(out);
  } else if (request.length) {
    const Fetched skip(problem.skip, true, place.head, place.row());
    const Token token = fetched.token();
    out = advance(rows, token, problem.mixer != Mixer::mamba2);
    if (problem.skip.data) out += skip.value() * token.v;
  }
  if (has_channels && slot != kNoSlot) store_rows(rows, problem.state, slot, place);
  if (ptx::lane() % kRowLanes == 0)
    store_one(problem.dtype, problem.out.at(place.request, 0, place.head) + 2 * place.row(), out);
}

}  // namespace attngen::linear::step::decode
