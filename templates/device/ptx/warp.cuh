// Exchanges within a warp. A quad is four neighbouring lanes, which share a row of an accumulator.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen::ptx {

constexpr unsigned kAllLanes = 0xffffffffu;

DEVICE int lane() { return threadIdx.x % 32; }

DEVICE int broadcast(int value, int source) { return __shfl_sync(kAllLanes, value, source); }

// A value that all lanes already agree on, marked so that the compiler may keep it in a uniform register.
DEVICE int uniform(int value) { return broadcast(value, 0); }

// The compiler's front end then knows nothing of the value, and cannot rearrange what is made of it.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
DEVICE T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <class T>
DEVICE T* pointer_of_lane(T* pointer, int source) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(pointer), source));
}

// Joins the values of each kLanes neighbouring lanes, and gives the result to all of them.
template <int kLanes, class T, class Join>
DEVICE T reduce_lanes(T x, Join join) {
  UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2)
    x = join(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Word j of lane i of a quad becomes word i of lane j.
DEVICE void quad_transpose(uint32_t (&words)[4]) {
  UNROLL
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane() & distance;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? received : words[i];
      words[i + distance] = upper ? words[i + distance] : received;
    }
  }
}

// The sum over this lane and all lower ones.
template <class T>
DEVICE T inclusive_sum(T x) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, x, distance);
    if (lane() >= distance) x += lower;
  }
  return x;
}

}  // namespace attngen::ptx
