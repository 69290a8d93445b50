// Tokens in float32 in shared memory, ready for the recurrence: from a call's tensors, or from a replay log.
#pragma once

#include "linear/gates.cuh"
#include "linear/lane_sums.cuh"
#include "linear/step/lane_rows.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

struct Token {
  Channels q[kWarpLanes], k[kWarpLanes], decay[kWarpLanes];  // zeros past key_dim
  float v[rows_at_once(0)];                                  // of the block's rows; from a log, u
  float beta, k_dot_q;
};
static_assert(kMostKeyChannels == kWarpLanes * Channels::kCount && rows_at_once(0) == 2 * kWarpLanes);

DEVICE float dot(const Channels& a, const Channels& b) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < Channels::kCount; ++i) sum += a.values[i] * b.values[i];
  return sum_of_lanes(sum);
}

// Here and below, one warp has a token, and each lane eight of its channels.
DEVICE int lane_channel() { return ptx::lane() * Channels::kCount; }

// Two of a block's rows.
class FetchedValues {
 public:
  DEVICE FetchedValues(const Problem& problem, Real dtype, const char* row, int first) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int channel = first + 2 * ptx::lane() + i;
      values_[i] = {dtype, row + channel * bytes_of(dtype), channel < problem.value_dim};
    }
  }
  DEVICE void stage(Token& token) const {
    UNROLL
    for (int i = 0; i < 2; ++i) token.v[2 * ptx::lane() + i] = values_[i].value();
  }

 private:
  Fetched values_[2];
};

DEVICE void stage_token(Token& token, const Problem& problem, Place place, int row) {
  const int channel = lane_channel(), key_head = problem.group.quotient(place.head);
  const bool has_channels = channel < problem.key_dim,
             has_gates = has_channels && problem.mixer == Mixer::kda;
  const Real dtype = problem.dtype == Real::fp16 ? Real::fp16 : Real::bf16;
  const Reals& gate = problem.gates.gate;
  const FetchedChannels raw_q(dtype, problem.q.at(place.request, row, key_head) + 2 * channel, has_channels);
  const FetchedChannels raw_k(dtype, problem.k.at(place.request, row, key_head) + 2 * channel, has_channels);
  const FetchedValues values(problem, dtype, problem.v.at(place.request, row, place.head), place.first_row);
  const FetchedGates raw_gates(problem.gates, place.request, row, place.head, true);
  Channels decay{};
  if (has_gates) {
    const FetchedChannels raw(gate.dtype, gate.address(place.request, row, place.head, channel), true);
    Fetched biases[Channels::kCount];
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i)
      biases[i] = {problem.gates.bias, true, place.head, channel + i};
    decay = raw.values();
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) decay.values[i] += biases[i].value();
    to_log_decays(decay.values, problem.gates, raw_gates.rate());
    UNROLL
    for (float& value : decay.values) value = decay_of(value);
  }
  const TokenGates gates = raw_gates.activated();
  const float shared_decay = decay_of(gates.log_decay);
  UNROLL
  for (float& value : decay.values) value = has_channels && !has_gates ? shared_decay : value;

  values.stage(token);
  const Channels q = raw_q.values(), k = raw_k.values();
  const float q_squares = dot(q, q), k_squares = dot(k, k), k_dot_q = dot(k, q);
  const float q_scale = problem.scale * (problem.normalises ? rsqrtf(q_squares + kNormEpsilon) : 1);
  const float k_scale = problem.normalises ? rsqrtf(k_squares + kNormEpsilon) : 1;
  token.q[ptx::lane()] = q.times(q_scale);
  token.k[ptx::lane()] = k.times(k_scale);
  token.decay[ptx::lane()] = decay;
  if (ptx::lane() == 0) token.beta = gates.beta, token.k_dot_q = k_dot_q * k_scale * q_scale;
}

DEVICE void stage_logged_token(Token& token, const Problem& problem, const float* logged, int first_row) {
  const int channel = lane_channel();
  const auto bytes_at = [&](int index) { return reinterpret_cast<const char*>(logged + index); };
  const FetchedChannels k(Real::fp32, bytes_at(channel), channel < problem.key_dim);
  const FetchedChannels decay(Real::fp32, bytes_at(problem.key_dim + channel), channel < problem.key_dim);
  FetchedValues(problem, Real::fp32, bytes_at(2 * problem.key_dim), first_row).stage(token);
  token.k[ptx::lane()] = k.values();
  token.decay[ptx::lane()] = decay.values();
}

DEVICE void log_keys(const Token& token, int key_dim, float* logged) {
  if (lane_channel() >= key_dim) return;
  *reinterpret_cast<Channels*>(logged + lane_channel()) = token.k[ptx::lane()];
  *reinterpret_cast<Channels*>(logged + key_dim + lane_channel()) = token.decay[ptx::lane()];
}

}  // namespace attngen::linear::step
