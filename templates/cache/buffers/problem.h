// Checked buffer calls, as their kernels receive them. All sizes and strides are in bytes.
#pragma once

#include <cstdint>

#include "cache/buffers/window.h"
#include "device/alarm.h"
#include "device/chunk.h"

namespace attngen::buffers {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;           // at least: room for 64 registers
constexpr int kWindowsPerThread = 4;      // whose loads are in flight together
constexpr int kMaxAxes = 6;               // of the grid of an entry's runs
constexpr int kFragmentsPerLaunch = 256;  // whose addresses travel as the kernel's parameters
constexpr int kMostCompared = kThreads;   // slots or ranges of a call, each with every other

HOST_DEVICE int request_of(int64_t entry) { return lesser<int64_t>(entry, INT32_MAX); }

// Division of any n in [0, 2^63) by a number known on the host.
struct WideDivisor {
  int64_t value;
  uint64_t multiplier;
  int shift;

  static WideDivisor of(int64_t value) {
    int shift = 0;
    while ((uint64_t{1} << shift) < uint64_t(value)) ++shift;
    return {value, uint64_t(ceil_div<__uint128_t>(__uint128_t{1} << (63 + shift), value)), shift};
  }
  HOST_DEVICE int64_t quotient(int64_t n) const {
    return int64_t(uint64_t(__uint128_t(2 * uint64_t(n)) * multiplier >> 64) >> shift);
  }
};

struct Indices {
  const char* data;
  int64_t stride;
  bool is_int64;

  HOST_DEVICE int64_t at(int64_t i) const {
    const char* address = data + i * stride;
    return is_int64 ? *reinterpret_cast<const int64_t*>(address) : *reinterpret_cast<const int32_t*>(address);
  }
};

struct Axis {
  WideDivisor size;
  int64_t target_stride, source_stride;
};

// A window, by its entry of the batch, the offsets of its run within that entry, and its place in the run.
struct Place {
  int64_t entry, target_offset, source_offset, window;
};

// A batch of entries, each a strided grid of runs of contiguous bytes.
struct Transfer {
  char* target;
  const char* source;
  int64_t target_stride, source_stride;  // between entries
  int64_t run_bytes, window_count;
  WideDivisor windows_per_run;
  int axis_count;
  Axis axes[kMaxAxes];  // of the grid, innermost first
  Indices slots;        // a fill writes entry i at slots[i], and a copy reads it there
  int64_t slot_count;
  bool zeroes_skipped;  // a copy's entries that have a negative slot
  Alarm alarm;

  HOST_DEVICE Place place_of(int64_t window) const {
    int64_t rest = windows_per_run.quotient(window);
    Place place{0, 0, 0, window - rest * windows_per_run.value};
    NO_UNROLL
    for (int i = 0; i < axis_count; ++i) {
      const int64_t outer = axes[i].size.quotient(rest), index = rest - outer * axes[i].size.value;
      place.target_offset += index * axes[i].target_stride;
      place.source_offset += index * axes[i].source_stride;
      rest = outer;
    }
    place.entry = rest;
    return place;
  }
};

// The source, if there is one, has one element for each entry.
struct Fill {
  Transfer transfer;
  Chunk value;  // without a source: one element, repeated
  int element_bytes;
  int compared_slots = 0;  // a warp looks for a repeat of each, in blocks after those that fill
  unsigned filling_blocks = 0;
};

struct Fragments {
  Transfer transfer;
  const char* sources[kFragmentsPerLaunch];  // of each entry
};

// Ranges whose sizes only the device knows. A team of blocks shares kThreads of them.
struct Ranges {
  char* target;
  const char* source;
  int64_t target_elements, source_elements;
  Indices target_offsets, source_offsets, sizes;  // in elements
  int64_t count;
  int element_bytes;
  int blocks_per_team;
  Alarm alarm{};
};

}  // namespace attngen::buffers
