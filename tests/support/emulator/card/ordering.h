// Which accesses come before which, as vector clocks. The lanes of a warp share one.
#pragma once

#include <cstdint>

#include "threads.h"

namespace emulator {

// An agent is a warp, or the copies that it has issued.
constexpr int kAgents = 2 * kMostWarps;
inline int copies_of(int warp) { return kMostWarps + warp; }

// For each agent, the time up to which its accesses are known to be done.
struct Knowledge {
  uint32_t done[kAgents] = {};
  uint32_t fenced[kAgents] = {};  // and to be visible to wgmma and TMA
  bool previous_kernel_is_done = false;

  void learn(const Knowledge& other) {
    previous_kernel_is_done |= other.previous_kernel_is_done;
    for (int agent = 0; agent < kAgents; ++agent) {
      done[agent] = done[agent] < other.done[agent] ? other.done[agent] : done[agent];
      fenced[agent] = fenced[agent] < other.fenced[agent] ? other.fenced[agent] : fenced[agent];
    }
  }
};

inline Knowledge known_to[kMostWarps];
inline uint32_t time_of[kAgents];

// The warp's later accesses get a later time.
inline Knowledge& close_epoch() {
  known_to[own_warp()].done[own_warp()] = time_of[own_warp()]++;
  return known_to[own_warp()];
}

inline void release_to(Knowledge& barrier) { barrier.learn(close_epoch()); }
inline void acquire_from(const Knowledge& barrier) { known_to[own_warp()].learn(barrier); }

}  // namespace emulator
