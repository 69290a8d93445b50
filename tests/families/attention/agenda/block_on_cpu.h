// Runs one block of a simple kernel on the CPU. Its threads are coroutines that switch at barriers.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#define DEVICE inline

struct Index {
  unsigned x;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline Index threadIdx, blockIdx, blockDim;

namespace block_on_cpu {

constexpr size_t kStackBytes = 32 << 10;

inline ucontext_t scheduler;
inline std::vector<ucontext_t> threads;
inline std::function<void()> body;
inline unsigned running;

// Gives every thread the values of all.
class Meeting {
 public:
  const std::vector<uint64_t>& exchange(unsigned count, unsigned place, uint64_t value) {
    const unsigned round = round_;
    values_[round % 2].resize(count);
    values_[round % 2][place] = value;
    if (++arrived_ == count) arrived_ = 0, ++round_;
    while (round_ == round) swapcontext(&threads[threadIdx.x], &scheduler);
    return values_[round % 2];
  }

 private:
  std::vector<uint64_t> values_[2];
  unsigned arrived_ = 0, round_ = 0;
};

inline Meeting whole_block, warps[32];

inline const std::vector<uint64_t>& of_warp(uint64_t value) {
  return warps[threadIdx.x / 32].exchange(32, threadIdx.x % 32, value);
}

// Threads take their turns from the last to the first, so that none relies on being early.
inline void run(unsigned block, unsigned count, std::function<void()> kernel) {
  const std::unique_ptr<char[]> stacks(new char[count * kStackBytes]);
  static std::vector<bool> has_ended;
  has_ended.assign(count, false);
  blockIdx.x = block, blockDim.x = running = count, body = kernel;
  threads.resize(count);
  for (unsigned i = 0; i < count; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], [] { body(), has_ended[threadIdx.x] = true, --running; }, 0);
  }
  while (running) {
    for (unsigned i = count; i-- > 0;) {
      if (!has_ended[i]) threadIdx.x = i, swapcontext(&scheduler, &threads[i]);
    }
  }
}

}  // namespace block_on_cpu

inline int __syncthreads_count(bool holds) {
  int count = 0;
  for (const uint64_t value : block_on_cpu::whole_block.exchange(blockDim.x, threadIdx.x, holds))
    count += value;
  return count;
}
inline bool __syncthreads_or(bool holds) { return __syncthreads_count(holds); }
inline void __syncthreads() { block_on_cpu::whole_block.exchange(blockDim.x, threadIdx.x, 0); }
inline void __syncwarp() { block_on_cpu::of_warp(0); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, &block_on_cpu::of_warp(bits)[lane], sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
inline uint32_t __reduce_min_sync(unsigned, uint32_t value) {
  for (const uint64_t other : block_on_cpu::of_warp(value)) value = std::min<uint32_t>(value, other);
  return value;
}
inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class T, class U>
T atomicAdd(T* total, U value) {
  return (*total += value) - value;
}
template <class T, class U>
void atomicMin(T* least, U value) {
  *least = std::min<T>(*least, value);
}
template <class T, class U>
void atomicMax(T* most, U value) {
  *most = std::max<T>(*most, value);
}
