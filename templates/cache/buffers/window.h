// Runs of bytes are written in aligned windows of 16, wherever they and their sources start.
#pragma once

#include <cstdint>

#include "device/arithmetic.h"

namespace attngen::buffers {

constexpr int kWindowBytes = 16;
constexpr int kWordBytes = 4;

// The most windows that a run touches, if it starts at most `lead` bytes into the first.
HOST_DEVICE constexpr int64_t windows_of(int64_t run_bytes, int lead) {
  return run_bytes ? ceil_div<int64_t>(lead + run_bytes, kWindowBytes) : 0;
}

// The part of a run that lies in one window.
struct Window {
  int64_t offset;  // in the run
  int bytes;

  HOST_DEVICE static Window of(uintptr_t target, int64_t run_bytes, int64_t index) {
    const int64_t start = index * kWindowBytes - int(target % kWindowBytes);
    const int64_t begin = greater<int64_t>(start, 0), end = lesser(start + kWindowBytes, run_bytes);
    return {begin, int(greater<int64_t>(end - begin, 0))};
  }

  // Whether it is full, and the aligned words that hold its source lie within the run.
  HOST_DEVICE bool is_made_of_words(uintptr_t source, int64_t run_bytes) const {
    const int skew = (source + offset) % kWordBytes;  // how far into a word the source starts
    return bytes == kWindowBytes &&
           (skew == 0 || (offset >= skew && offset - skew + kWindowBytes + kWordBytes <= run_bytes));
  }
};

}  // namespace attngen::buffers
