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

template <class T>
struct alignas(kLaneTokens * sizeof(T)) LaneValues {
  T values[kLaneTokens];
};

// All loads are issued before the first is used.
template <class T, int kSpans>
DEVICE void load_values(const Logits& logits, int row, const int (&spans)[kSpans], T absent,
                        LaneValues<T> (&lanes)[kSpans]) {
  const T* data = reinterpret_cast<const T*>(logits.data + row * logits.row_stride);
  UNROLL
  for (int s = 0; s < kSpans; ++s) lanes[s] = {{absent, absent, absent, absent}};
  if (logits.aligned) {
    UNROLL
    for (int s = 0; s < kSpans; ++s)
      if (const int first = first_token(spans[s]); first < logits.vocab)
        lanes[s] = *reinterpret_cast<const LaneValues<T>*>(data + first);
    return;
  }
  UNROLL
  for (int s = 0; s < kSpans; ++s) {
    const int first = first_token(spans[s]);
    UNROLL
    for (int i = 0; i < kLaneTokens; ++i)
      if (first + i < logits.vocab) lanes[s].values[i] = data[first + i];
  }
}

// Tokens past the vocabulary are -inf.
template <int kSpans>
DEVICE void load_spans(const Logits& logits, int row, const int (&spans)[kSpans], LaneLogits (&x)[kSpans]) {
  const auto load = [&](auto absent, auto widen) {
    LaneValues<decltype(absent)> lanes[kSpans];
    load_values(logits, row, spans, absent, lanes);
    UNROLL
    for (int s = 0; s < kSpans; ++s) {
      UNROLL
      for (int i = 0; i < kLaneTokens; ++i) x[s][i] = widen(lanes[s].values[i]);
    }
  };
  if (logits.format == Format::fp32) {
    load(-INFINITY, [](float value) { return value; });
  } else if (logits.format == Format::fp16) {
    load(uint16_t{0xfc00}, [](uint16_t bits) { return ptx::unpack<Dtype::fp16>(bits).x; });
  } else {
    load(uint16_t{0xff80}, [](uint16_t bits) { return ptx::unpack<Dtype::bf16>(bits).x; });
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
