// A warp's access to spans of logits. Each lane has four neighbouring tokens of a span.
#pragma once

#include <cfloat>
#include <cmath>

#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"
#include "generation/sample/problem.h"

namespace attngen::sample {

using LaneLogits = float[kLaneTokens];

DEVICE int warp() { return threadIdx.x / kWarpLanes; }
DEVICE int first_token(int span) { return span * kSpanTokens + ptx::lane() * kLaneTokens; }

// Each lane's four elements, as they lie in memory. All loads are issued before the first is used.
template <class Element, class Vector, int kSpans>
DEVICE void load_elements(const Logits& logits, int row, const int (&spans)[kSpans], Element absent,
                          Vector (&vectors)[kSpans]) {
  const Element* data = reinterpret_cast<const Element*>(logits.data + row * logits.row_stride);
  const auto joined = [](auto element) {
    if constexpr (sizeof(Element) == sizeof(float)) {
      return Vector{element(0), element(1), element(2), element(3)};
    } else {
      return Vector{element(0) | uint32_t{element(1)} << 16, element(2) | uint32_t{element(3)} << 16};
    }
  };
  if (logits.aligned) {
    UNROLL
    for (int s = 0; s < kSpans; ++s) {
      const int first = first_token(spans[s]);
      vectors[s] = joined([&](int) { return absent; });
      if (first < logits.vocab) vectors[s] = *reinterpret_cast<const Vector*>(data + first);
    }
    return;
  }
  UNROLL
  for (int s = 0; s < kSpans; ++s) {
    const int first = first_token(spans[s]);
    vectors[s] = joined([&](int i) { return first + i < logits.vocab ? data[first + i] : absent; });
  }
}

template <Dtype kDtype, int kSpans>
DEVICE void widen(const uint2 (&vectors)[kSpans], LaneLogits (&x)[kSpans]) {
  UNROLL
  for (int s = 0; s < kSpans; ++s) {
    const float2 low = ptx::unpack<kDtype>(vectors[s].x), high = ptx::unpack<kDtype>(vectors[s].y);
    x[s][0] = low.x, x[s][1] = low.y, x[s][2] = high.x, x[s][3] = high.y;
  }
}

// Tokens past the vocabulary are -inf.
template <int kSpans>
DEVICE void load_spans(const Logits& logits, int row, const int (&spans)[kSpans], LaneLogits (&x)[kSpans]) {
  if (logits.format == Format::fp32) {
    float4 vectors[kSpans];
    load_elements(logits, row, spans, -INFINITY, vectors);
    UNROLL
    for (int s = 0; s < kSpans; ++s)
      x[s][0] = vectors[s].x, x[s][1] = vectors[s].y, x[s][2] = vectors[s].z, x[s][3] = vectors[s].w;
  } else {
    const bool is_fp16 = logits.format == Format::fp16;
    uint2 vectors[kSpans];
    load_elements(logits, row, spans, uint16_t(is_fp16 ? 0xfc00 : 0xff80), vectors);
    is_fp16 ? widen<Dtype::fp16>(vectors, x) : widen<Dtype::bf16>(vectors, x);
  }
}

// Equal logits get equal bits, NaN becomes canonical, and +inf the largest float, so that it can be
// subtracted.
DEVICE float normalised(float logit) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(logit) : "f"(__fadd_rn(logit, 0.f)), "f"(FLT_MAX));
  return logit;
}

DEVICE void normalise(LaneLogits& x) {
  UNROLL
  for (float& logit : x) logit = normalised(logit);
}

DEVICE float load_logit(const Logits& logits, int row, int token) {
  const char* data = logits.data + row * logits.row_stride;
  const auto narrow = [&] { return reinterpret_cast<const uint16_t*>(data)[token]; };
  return normalised(logits.format == Format::fp32   ? reinterpret_cast<const float*>(data)[token]
                    : logits.format == Format::fp16 ? ptx::unpack<Dtype::fp16>(narrow()).x
                                                    : ptx::unpack<Dtype::bf16>(narrow()).x);
}

// What a block of a streaming launch works on.
struct Segment {
  int row, begin;         // `begin` is a token
  int spans[kWarpSpans];  // this warp's

  DEVICE explicit Segment(const Logits& logits) : row(logits.segments.quotient(blockIdx.x)) {
    const int index = blockIdx.x - row * logits.segments.value;
    begin = index * kSegmentTokens;
    UNROLL
    for (int s = 0; s < kWarpSpans; ++s) spans[s] = index * kSegmentSpans + warp() * kWarpSpans + s;
  }
};

}  // namespace attngen::sample
