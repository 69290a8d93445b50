// A warp's access to spans of logits. Each lane has four neighbouring tokens of a span.
#pragma once

#include <cfloat>
#include <cmath>

#include "ptx/numbers.cuh"
#include "ptx/warp.cuh"
#include "sample/problem.h"

namespace attngen::sample {

using LaneLogits = float[kLaneTokens];

DEVICE int warp() { return threadIdx.x / kWarpLanes; }
DEVICE int first_token(int span) { return span * kSpanTokens + ptx::lane() * kLaneTokens; }

DEVICE float2 unpack(Format format, uint32_t pair) {
  return format == Format::fp16 ? ptx::unpack<Dtype::fp16>(pair) : ptx::unpack<Dtype::bf16>(pair);
}

// Tokens past the vocabulary are -inf. All loads are issued before the first is used.
template <int kSpans>
DEVICE void load_spans(const Logits& logits, int row, const int (&spans)[kSpans], LaneLogits (&x)[kSpans]) {
  const char* data = logits.data + row * logits.row_stride;
  if (logits.format == Format::fp32) {
    UNROLL
    for (int s = 0; s < kSpans; ++s) {
      const int first = first_token(spans[s]);
      const float* source = reinterpret_cast<const float*>(data) + first;
      UNROLL
      for (int i = 0; i < kLaneTokens; ++i)
        x[s][i] = !logits.aligned && first + i < logits.vocab ? source[i] : -INFINITY;
      if (logits.aligned && first < logits.vocab) {
        const float4 four = *reinterpret_cast<const float4*>(source);
        x[s][0] = four.x, x[s][1] = four.y, x[s][2] = four.z, x[s][3] = four.w;
      }
    }
    return;
  }
  const uint32_t absent = logits.format == Format::fp16 ? 0xfc00 : 0xff80;
  uint2 pairs[kSpans];
  UNROLL
  for (int s = 0; s < kSpans; ++s) {
    const int first = first_token(spans[s]);
    const uint16_t* source = reinterpret_cast<const uint16_t*>(data) + first;
    const auto one = [&](int i) { return !logits.aligned && first + i < logits.vocab ? source[i] : absent; };
    pairs[s] = {one(0) | one(1) << 16, one(2) | one(3) << 16};
    if (logits.aligned && first < logits.vocab) pairs[s] = *reinterpret_cast<const uint2*>(source);
  }
  UNROLL
  for (int s = 0; s < kSpans; ++s) {
    const float2 low = unpack(logits.format, pairs[s].x), high = unpack(logits.format, pairs[s].y);
    x[s][0] = low.x, x[s][1] = low.y, x[s][2] = high.x, x[s][3] = high.y;
  }
}

// Equal logits get equal bits, NaN becomes canonical, and +inf the largest float, so that it can be
// subtracted.
DEVICE void normalise(LaneLogits& x) {
  UNROLL
  for (int i = 0; i < kLaneTokens; ++i)
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(x[i]) : "f"(__fadd_rn(x[i], 0.f)), "f"(FLT_MAX));
}

// What a block of a streaming launch works on.
struct Segment {
  int row, begin;         // `begin` is a token
  int spans[kWarpSpans];  // this warp's

  DEVICE explicit Segment(const Logits& logits) : row(blockIdx.x / logits.segments()) {
    const int index = blockIdx.x - row * logits.segments();
    begin = index * kSegmentTokens;
    UNROLL
    for (int s = 0; s < kWarpSpans; ++s) spans[s] = index * kSegmentSpans + warp() * kWarpSpans + s;
  }
};

}  // namespace attngen::sample
