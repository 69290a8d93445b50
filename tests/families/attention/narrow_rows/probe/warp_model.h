// A warp on the CPU: 32 coroutines, which take turns from one exchange of registers to the next.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstring>

#define DEVICE inline

struct uint4 {
  uint32_t x, y, z, w;
};

namespace model {

inline int lane;
inline ucontext_t scheduler, lanes[32];
alignas(1024) inline unsigned char shared[1 << 16];
inline bool has_bank_conflict;

inline void meet() { swapcontext(&lanes[lane], &scheduler); }

// Gives `read` every lane's value.
template <class T, class Read>
void exchange(const T& mine, Read read) {
  static T values[32];
  values[lane] = mine;
  meet();
  read(values);
  meet();
}

template <class T>
T load(uint32_t address) {
  T value;
  std::memcpy(&value, shared + address, sizeof value);
  return value;
}

template <class Body>
void run_warp(Body body) {
  static char stacks[32][1 << 16];
  static Body* running;
  running = &body;
  for (int i = 0; i < 32; ++i) {
    getcontext(&lanes[i]);
    lanes[i].uc_stack = {.ss_sp = stacks[i], .ss_size = sizeof stacks[i]};
    lanes[i].uc_link = &scheduler;
    makecontext(&lanes[i], [] { (*running)(), running = lane == 31 ? nullptr : running; }, 0);
  }
  while (running) {
    for (lane = 0; lane < 32; ++lane) swapcontext(&scheduler, &lanes[lane]);
  }
}

}  // namespace model

inline void __syncwarp() { model::meet(); }
