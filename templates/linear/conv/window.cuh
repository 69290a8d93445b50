// The last inputs of a thread's channels, and the weights that they meet.
#pragma once

#include "linear/bundles.cuh"
#include "linear/conv/problem.h"

namespace attngen::linear::conv {

// Oldest first. A width under kMostWidth uses only the newest.
struct Window {
  Bundle inputs[kHistory];

  DEVICE static Window all(float value) {
    return {{Bundle::all(value), Bundle::all(value), Bundle::all(value)}};
  }

  DEVICE void push(const Bundle& input) { *this = {{inputs[1], inputs[2], input}}; }

  DEVICE static Window load(const Pool& pool, const char* address, int width, unsigned present) {
    Fetched fetched[kHistory];
    UNROLL
    for (int i = 0; i < kHistory; ++i) {
      const int column = i - (kMostWidth - width);
      if (column >= 0) fetched[i].fetch(pool, address + column * pool.strides[1], present);
    }
    Window stored;
    UNROLL
    for (int i = 0; i < kHistory; ++i) stored.inputs[i] = fetched[i].converted(pool);
    return pool.is_interleaved ? stored.reordered<false>() : stored;
  }

  DEVICE void store(const Pool& pool, char* address, int width, unsigned present) const {
    const Window stored = pool.is_interleaved ? reordered<true>() : *this;
    UNROLL
    for (int i = 0; i < kHistory; ++i) {
      const int column = i - (kMostWidth - width);
      if (column >= 0) stored.inputs[i].store(pool, address + column * pool.strides[1], present);
    }
  }

 private:
  // Into the order of an interleaved pool, or back.
  template <bool kInterleaves>
  DEVICE Window reordered() const {
    Window result;
    UNROLL
    for (int place = 0; place < kHistory * kBundle; ++place) {
      const int third = place / kBundle, within = place % kBundle;
      const int column = place % kHistory, channel = place / kHistory;
      if constexpr (kInterleaves) {
        result.inputs[third].values[within] = inputs[column].values[channel];
      } else {
        result.inputs[column].values[channel] = inputs[third].values[within];
      }
    }
    return result;
  }
};

struct Filter {
  Bundle taps[kBundle];  // of each channel; the last meets the newest input
  Bundle bias;

  DEVICE Bundle apply(const Problem& problem, const Window& window, const Bundle& input) const {
    Bundle result = bias;
    UNROLL
    for (int tap = 0; tap < kMostWidth; ++tap) {
      if (tap < kMostWidth - kLeastWidth && tap < kMostWidth - problem.width) continue;  // 0 * inf is not 0
      const Bundle& met = tap < kHistory ? window.inputs[tap] : input;
      UNROLL
      for (int i = 0; i < kBundle; ++i)
        result.values[i] = fmaf(taps[i].values[tap], met.values[i], result.values[i]);
    }
    if (!problem.skips_activation) {
      UNROLL
      for (float& value : result.values) value *= logistic(value);
    }
    return result;
  }
};

struct FetchedFilter {
  Fetched taps[kBundle], bias;

  DEVICE FetchedFilter(const Problem& problem, int channel, unsigned present) {
    const int unused = kMostWidth - problem.width;
    UNROLL
    for (int i = 0; i < kBundle; ++i) {
      if (present >> i & 1)
        taps[i].fetch(problem.weight, problem.weight.address(channel + i, -unused), ~0u << unused);
    }
    if (problem.bias.data) bias.fetch(problem.bias, problem.bias.address(channel), present);
  }

  DEVICE Filter converted(const Problem& problem) const {
    Filter filter;
    UNROLL
    for (int i = 0; i < kBundle; ++i) filter.taps[i] = taps[i].converted(problem.weight);
    filter.bias = bias.converted(problem.bias);
    return filter;
  }
};

}  // namespace attngen::linear::conv
