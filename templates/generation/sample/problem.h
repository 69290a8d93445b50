// Sampling takes two launches. The first streams the logits, and summarises each span of 128 tokens. In the
// second, one block a row picks the token, and reads again only the spans that can matter.
//
// Spans and blocks have fixed sizes, so a row's sums have one order whatever the batch.
#pragma once

#include <cstdint>

#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/chunk.h"
#include "generation/sample/sort_key.h"

namespace attngen::sample {

constexpr int kLaneTokens = 4;  // one call of Philox
constexpr int kSpanTokens = kWarpLanes * kLaneTokens;
constexpr int kWarpSpans = 4;  // whose loads are in flight together

// The first launch.
constexpr int kStreamThreads = 256;
constexpr int kStreamBlocksPerSm = 5;
constexpr int kSegmentSpans = kStreamThreads / kWarpLanes * kWarpSpans;  // of one streaming block
constexpr int kSegmentTokens = kSegmentSpans * kSpanTokens;

// The second: a thread for each bin of a radix digit, and for each of the top k.
constexpr int kChoiceBits = 10;
constexpr int kChoiceThreads = 1 << kChoiceBits;

enum class Format { fp32, fp16, bf16 };

struct Logits {
  char* data;
  int64_t row_stride;  // in bytes
  int vocab;
  Format format;
  bool aligned;      // a lane's tokens can be one access
  Divisor segments;  // of a row

  HOST_DEVICE int spans() const { return ceil_div(vocab, kSpanTokens); }
};

// A value for each row, or `fallback` for all.
template <class T>
struct PerRow {
  T* data;
  int64_t stride;
  T fallback;

  HOST_DEVICE T at(int row) const { return data ? data[row * stride] : fallback; }
  HOST_DEVICE void set(int row, T value) const {
    if (data) data[row * stride] = value;
  }
};

// In the workspace: three words for each span of each row. With e = scale * (logit - maximum) for its tokens:
//   maximum = max logit,   mass = sum 2^e,   score bound >= max (e + noise)
struct Summaries {
  static constexpr int kWords = 3;

  void* data;
  int spans;

  static size_t bytes(int rows, int spans) { return size_t(rows) * spans * kWords * sizeof(float); }
  HOST_DEVICE Summaries of(int row) const { return {maxima() + int64_t{row} * spans * kWords, spans}; }

  HOST_DEVICE OrderedBits* maxima() const { return static_cast<OrderedBits*>(data); }
  HOST_DEVICE float* masses() const { return static_cast<float*>(data) + spans; }
  HOST_DEVICE float* score_bounds() const { return masses() + spans; }
};

struct Problem {
  int rows;
  bool is_paired;  // the second launch gives each row a cluster of two blocks
  Logits logits;
  Summaries summaries;
  PerRow<int32_t> out, top_k;
  PerRow<float> log_probs, temperature, top_p, min_p;
  PerRow<uint64_t> seed, offset;
  Alarm alarm;
};

}  // namespace attngen::sample
