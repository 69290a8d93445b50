// Copies one window. Loading and storing are apart, so that a thread can have several windows in flight.
#pragma once

#include "cache/buffers/window.h"
#include "device/chunk.h"

namespace attngen::buffers {

class WindowCopy {
 public:
  // A copy that is never loaded stores nothing.
  DEVICE void load(char* run_target, const char* run_source, int64_t run_bytes, int64_t index) {
    const Window window = Window::of(uintptr_t(run_target), run_bytes, index);
    target_ = run_target + window.offset;
    const char* source = run_source + window.offset;
    if (!window.is_made_of_words(uintptr_t(run_source), run_bytes)) {
      // An edge is read when it is stored. Until then, the words hold its source.
      words_[0] = uint32_t(uintptr_t(source));
      words_[1] = uint32_t(uintptr_t(source) >> 32);
      state_ = window.bytes;
      return;
    }
    const int skew = uintptr_t(source) % kWordBytes;
    state_ = ~skew;
    if (uintptr_t(source) % kWindowBytes == 0) {
      const uint4 chunk = __ldg(reinterpret_cast<const uint4*>(source));
      words_[0] = chunk.x, words_[1] = chunk.y, words_[2] = chunk.z, words_[3] = chunk.w;
      return;
    }
    const uint32_t* aligned = reinterpret_cast<const uint32_t*>(source - skew);
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i) words_[i] = __ldg(aligned + i);
    if (skew) words_[Chunk::kWords] = __ldg(aligned + Chunk::kWords);
  }

  DEVICE bool was_loaded() const { return state_ != kNotLoaded; }

  DEVICE void store() const {
    if (state_ > 0 && was_loaded()) store_edge();
    if (state_ >= 0) return;
    const auto word = [&](int i) { return __funnelshift_r(words_[i], words_[i + 1], 8 * ~state_); };
    __stwb(reinterpret_cast<uint4*>(target_), uint4{word(0), word(1), word(2), word(3)});
  }

 private:
  static constexpr int kNotLoaded = kWindowBytes + 1;

  DEVICE void store_edge() const {
    const uintptr_t source = uintptr_t(words_[1]) << 32 | words_[0];
    const bool in_words = (source | uintptr_t(target_) | state_) % kWordBytes == 0;
    in_words ? store_edge_as<uint32_t>(source) : store_edge_as<uint8_t>(source);
  }

  template <class Unit>
  DEVICE void store_edge_as(uintptr_t source) const {
    constexpr int kInFlight = 4;
    const int count = state_ / sizeof(Unit);
    NO_UNROLL
    for (int first = 0; first < count; first += kInFlight) {
      Unit units[kInFlight];
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        if (first + i < count) units[i] = __ldg(reinterpret_cast<const Unit*>(source) + first + i);
      UNROLL
      for (int i = 0; i < kInFlight; ++i)
        if (first + i < count) reinterpret_cast<Unit*>(target_)[first + i] = units[i];
    }
  }

  char* target_;
  uint32_t words_[Chunk::kWords + 1] = {};
  // The bytes of an edge; or, inverted, how far into the words a full window starts.
  int state_ = kNotLoaded;
};

}  // namespace attngen::buffers
