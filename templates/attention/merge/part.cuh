// A partial attention result, and how two are joined.
#pragma once

#include <cfloat>

#include "attention/merge/problem.h"
#include "device/channels.cuh"

namespace attngen::merge {

// Eight channels of a row's output, normalised, with its softmax. An LSE is a maximum whose sum is 1.
// The sum is 0 if the part saw no key, and NaN if it is spoilt.
struct Part {
  float max = -INFINITY, sum = 0;
  Channels out{};

  DEVICE static Part of(float max, float sum) {
    const bool is_spoilt = isnan(max) || !(0 <= sum && sum <= FLT_MAX);
    return {max, is_spoilt ? NAN : max == -INFINITY ? 0.f : sum};
  }

  DEVICE bool is_empty() const { return sum == 0; }

  // An empty part's output may hold anything, NaN included.
  DEVICE Part joined(const Part& other) const {
    Part joint{fmaxf(max, other.max)};
    const float own_sum = sum_under(joint.max), other_sum = other.sum_under(joint.max);
    joint.sum = own_sum + other_sum <= FLT_MAX ? own_sum + other_sum : NAN;
    const float own_share = own_sum / joint.sum, other_share = other_sum / joint.sum;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      joint.out.values[i] = own_share * out.values[i] + other_share * other.out.values[i];
    }
    return other.is_empty() ? *this : joint;
  }

  // Two infinite maxima count as equal.
  DEVICE float sum_under(float higher) const { return sum * expf(max == higher ? 0.f : max - higher); }
};

DEVICE Channels widen(Format format, const Chunk& stored) {
  return format == Format::fp16 ? Channels::from<Dtype::fp16>(stored) : Channels::from<Dtype::bf16>(stored);
}

DEVICE Channels load(Format format, const char* row, int chunk) {
  if (format == Format::fp32) return reinterpret_cast<const Channels*>(row)[chunk];
  const Chunk stored = reinterpret_cast<const Chunk*>(row)[chunk];
  return widen(format, stored);
}

DEVICE void store(Format format, char* row, int chunk, const Channels& channels) {
  if (format == Format::fp32) {
    reinterpret_cast<Channels*>(row)[chunk] = channels;
  } else {
    reinterpret_cast<Chunk*>(row)[chunk] =
        format == Format::fp16 ? channels.to_chunk<Dtype::fp16>() : channels.to_chunk<Dtype::bf16>();
  }
}

}  // namespace attngen::merge
