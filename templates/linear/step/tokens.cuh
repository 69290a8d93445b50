// Tokens in float32 in shared memory, ready for the recurrence: from a call's tensors, or from a replay log.
#pragma once

#include "linear/gates.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

struct Token {
  Channels q[kWarpLanes], k[kWarpLanes], decay[kWarpLanes];  // zeros past key_dim
  float v[rows_at_once(0)];                                  // of the block's rows; from a log, u
  float beta, k_dot_q;
};
static_assert(kMostKeyChannels == kWarpLanes * Channels::kCount);

// The rows of one head that a block has at a time.
struct Place {
  int request, head, first_row;

  DEVICE Place unhoisted(int count) const {
    const int zero = varying_zero(count);
    return {request + zero, head + zero, first_row + zero};
  }
};

DEVICE float dot(const Channels& a, const Channels& b) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < Channels::kCount; ++i) sum += a.values[i] * b.values[i];
  return ptx::reduce_lanes<kWarpLanes>(sum, [](float x, float y) { return x + y; });
}

// Here and below, one warp has a token, and each lane eight of its channels.
DEVICE int lane_channel() { return ptx::lane() * Channels::kCount; }

DEVICE void stage_row_values(Token& token, const Problem& problem, Real dtype, const char* row, int first) {
  UNROLL
  for (int i = ptx::lane(); i < rows_at_once(0); i += kWarpLanes) {
    const bool exists = first + i < problem.value_dim;
    token.v[i] = exists ? load_one(dtype, row + (first + i) * bytes_of(dtype)) : 0;
  }
}

DEVICE void stage_token(Token& token, const Problem& problem, Place place, int row) {
  const int channel = lane_channel(), key_head = problem.group.quotient(place.head);
  const bool has_channels = channel < problem.key_dim;
  const HeadGates head_gates(problem.gates, place.head);
  Channels q{}, k{}, decay{};
  if (has_channels) {
    q = load_channels(problem.dtype, problem.q.at(place.request, row, key_head) + 2 * channel);
    k = load_channels(problem.dtype, problem.k.at(place.request, row, key_head) + 2 * channel);
  }
  stage_row_values(token, problem, problem.dtype, problem.v.at(place.request, row, place.head),
                   place.first_row);
  const TokenGates gates = head_gates.of_token(place.request, row);
  if (has_channels && problem.mixer == Mixer::kda) {
    const Reals& raw = problem.gates.gate;
    decay = load_channels(raw.dtype, raw.address(place.request, row, place.head, channel));
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) decay.values[i] += head_gates.bias(channel + i);
    head_gates.to_log_decays(decay.values);
    UNROLL
    for (float& value : decay.values) value = decay_of(value);
  } else if (has_channels) {
    UNROLL
    for (float& value : decay.values) value = decay_of(gates.log_decay);
  }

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
  const auto* k = reinterpret_cast<const Channels*>(logged + channel);
  const auto* decay = reinterpret_cast<const Channels*>(logged + problem.key_dim + channel);
  token.k[ptx::lane()] = channel < problem.key_dim ? *k : Channels{};
  token.decay[ptx::lane()] = channel < problem.key_dim ? *decay : Channels{};
  stage_row_values(token, problem, Real::fp32, reinterpret_cast<const char*>(logged + 2 * problem.key_dim),
                   first_row);
}

DEVICE void log_keys(const Token& token, int key_dim, float* logged) {
  if (lane_channel() >= key_dim) return;
  *reinterpret_cast<Channels*>(logged + lane_channel()) = token.k[ptx::lane()];
  *reinterpret_cast<Channels*>(logged + key_dim + lane_channel()) = token.decay[ptx::lane()];
}

}  // namespace attngen::linear::step
