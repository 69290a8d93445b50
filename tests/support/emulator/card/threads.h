// The threads of the running block. Each is a fiber, and runs until it must wait.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "module.h"

namespace emulator {

constexpr int kLanes = 32, kMostWarps = 32, kMostThreads = kLanes * kMostWarps;
constexpr uint32_t kAllLanes = ~0u;

struct Launch {
  const Module* module;
  void (*entry_point)(const void*);
  const void* params;
  unsigned blocks, threads, shared_bytes;
  int registers;  // of each thread, at the start
  bool overlaps_previous;
};

inline Launch launch;
inline int thread_index;

inline int own_lane() { return thread_index % kLanes; }
inline int own_warp() { return thread_index / kLanes; }
inline int warp_count() { return (launch.threads + kLanes - 1) / kLanes; }

// Returns what went wrong, or nothing.
std::string run_grid();

// Ends the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

bool is_on_a_stack(uintptr_t address);
uint32_t random_below(uint32_t limit);
uint32_t live_lanes(int warp);
int live_warps();

// What a thread waits for, as a report of a deadlock says it.
struct Reason {
  const char* what;
  int number = -1;
};

void suspend(Reason reason);
// For lanes whose warp has met, and now waits as one.
void restate_wait(uint32_t lanes, Reason reason);
void wake(int warp, uint32_t lanes);

class WaitList {
 public:
  void wait(Reason reason) {
    threads_.push_back(thread_index);
    suspend(reason);
  }
  bool is_empty() const { return threads_.empty(); }
  void wake_all() {
    for (const int thread : threads_) wake(thread / kLanes, 1u << thread % kLanes);
    threads_.clear();
  }

 private:
  std::vector<int> threads_;
};

}  // namespace emulator
