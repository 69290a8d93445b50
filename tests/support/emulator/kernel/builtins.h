// What nvcc declares in every source. translate.py deals with __global__, __shared__ and asm.
#pragma once

#include <math.h>
#include <cstdio>
#include <cstring>
#include <type_traits>

#include "numbers.h"

#define __CUDACC__ 1
#define __host__
#define __device__
#define __constant__
#define __grid_constant__
#define __forceinline__ EMULATOR_INLINE
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(holds) ((holds) ? void() : emulator::unsupported("a false __builtin_assume"))

#define EMULATOR_VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  EMULATOR_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }           \
  EMULATOR_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(longlong, long long)
EMULATOR_VECTORS(ulonglong, unsigned long long)

struct uint3 {
  unsigned x, y, z;
};
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Blocks and warps

EMULATOR_INLINE void __syncthreads() { emulator::barrier_sync(0); }
EMULATOR_INLINE int __syncthreads_count(int vote) {
  return emulator::barrier_sync(0, emulator::kWholeBlock, vote).ayes;
}
EMULATOR_INLINE int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
EMULATOR_INLINE int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
EMULATOR_INLINE void __syncwarp(unsigned lanes = ~0u) { emulator::sync_warp(lanes); }
EMULATOR_INLINE void __threadfence() {}
EMULATOR_INLINE void __threadfence_block() {}
EMULATOR_INLINE void __nanosleep(unsigned) { emulator::let_others_run(); }
EMULATOR_INLINE void __trap() { emulator::unsupported("trap"); }

EMULATOR_INLINE unsigned __ballot_sync(unsigned lanes, int vote) { return emulator::ballot(lanes, vote); }
EMULATOR_INLINE int __any_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, vote) != 0; }
EMULATOR_INLINE int __all_sync(unsigned lanes, int vote) { return __ballot_sync(lanes, !vote) == 0; }

#define EMULATOR_SHUFFLE(name, mode)                                                \
  template <class T>                                                                \
  EMULATOR_INLINE auto name(unsigned lanes, T value, int operand, int width = 32) { \
    using namespace emulator;                                                       \
    return bits_as<decltype(+value)>(                                               \
        shuffle(Shuffle::mode, lanes, bits_as<uint64_t>(+value), operand, width));  \
  }
EMULATOR_SHUFFLE(__shfl_sync, idx)
EMULATOR_SHUFFLE(__shfl_up_sync, up)
EMULATOR_SHUFFLE(__shfl_down_sync, down)
EMULATOR_SHUFFLE(__shfl_xor_sync, bfly)

#define EMULATOR_ACROSS_LANES(name, Result, first, next)                                        \
  template <class T>                                                                            \
  __attribute__((no_sanitize("thread"))) Result name(unsigned lanes, T own) {                   \
    emulator::LaneValues all;                                                                   \
    emulator::gather_lanes(#name, lanes, emulator::bits_as<uint64_t>(own), all);                \
    Result result = first;                                                                      \
    for (int lane = 0; lane < 32; ++lane)                                                       \
      if (const T x = emulator::bits_as<T>(all.at[lane]); all.lanes >> lane & 1) result = next; \
    return result;                                                                              \
  }
EMULATOR_ACROSS_LANES(__reduce_add_sync, T, 0, result + x)
EMULATOR_ACROSS_LANES(__reduce_min_sync, T, own, x < result ? x : result)
EMULATOR_ACROSS_LANES(__reduce_max_sync, T, own, x > result ? x : result)
EMULATOR_ACROSS_LANES(__reduce_and_sync, T, own, result& x)
EMULATOR_ACROSS_LANES(__reduce_or_sync, T, own, result | x)
EMULATOR_ACROSS_LANES(__match_any_sync, unsigned, 0, result | unsigned(x == own) << lane)

// Memory

EMULATOR_INLINE size_t __cvta_generic_to_shared(const void* pointer) {
  return emulator::shared_address(pointer);
}
EMULATOR_INLINE bool __isGlobal(const void* pointer) { return !emulator::is_shared(pointer); }

#define EMULATOR_LOAD(name)                  \
  template <class T>                         \
  EMULATOR_INLINE T name(const T* pointer) { \
    return *pointer;                         \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldca)
EMULATOR_LOAD(__ldcg)
EMULATOR_LOAD(__ldcs)

#define EMULATOR_STORE(name)                                           \
  template <class T>                                                   \
  EMULATOR_INLINE void name(T* pointer, std::common_type_t<T> value) { \
    *pointer = value;                                                  \
  }
EMULATOR_STORE(__stcg)
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stwb)

#define EMULATOR_ATOMIC(name, updated)                                               \
  template <class T>                                                                 \
  __attribute__((no_sanitize("thread"))) T name(T* pointer, std::common_type_t<T> x, \
                                                std::common_type_t<T> y = {}) {      \
    emulator::note_atomic(pointer, sizeof(T));                                       \
    const T old = *pointer;                                                          \
    *pointer = updated;                                                              \
    return old;                                                                      \
  }
EMULATOR_ATOMIC(atomicAdd, old + x)
EMULATOR_ATOMIC(atomicSub, old - x)
EMULATOR_ATOMIC(atomicMin, x < old ? x : old)
EMULATOR_ATOMIC(atomicMax, x > old ? x : old)
EMULATOR_ATOMIC(atomicAnd, old& x)
EMULATOR_ATOMIC(atomicOr, old | x)
EMULATOR_ATOMIC(atomicInc, old >= x ? 0 : old + 1)
EMULATOR_ATOMIC(atomicExch, x)
EMULATOR_ATOMIC(atomicCAS, old == x ? y : old)

// Bits

EMULATOR_INLINE unsigned __float_as_uint(float x) { return emulator::bits_as<unsigned>(x); }
EMULATOR_INLINE int __float_as_int(float x) { return emulator::bits_as<int>(x); }
EMULATOR_INLINE float __uint_as_float(unsigned x) { return emulator::bits_as<float>(x); }
EMULATOR_INLINE float __int_as_float(int x) { return emulator::bits_as<float>(x); }
EMULATOR_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
EMULATOR_INLINE int __popcll(uint64_t x) { return __builtin_popcountll(x); }
EMULATOR_INLINE int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
EMULATOR_INLINE int __ffs(unsigned x) { return __builtin_ffs(x); }
EMULATOR_INLINE int __ffsll(uint64_t x) { return __builtin_ffsll(x); }
EMULATOR_INLINE unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
EMULATOR_INLINE unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  return emulator::permute_bytes(a, b, selector & 0x7777);
}
EMULATOR_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
EMULATOR_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}

// Arithmetic

// glibc's keep a signalling NaN.
#define fminf emulator::min_of_numbers
#define fmaxf emulator::max_of_numbers

template <class A, class B>
EMULATOR_INLINE std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
EMULATOR_INLINE std::common_type_t<A, B> max(A a, B b) {
  return a < b || a != a ? b : a;
}
EMULATOR_INLINE int __vimax3_s32(int a, int b, int c) { return max(max(a, b), c); }
EMULATOR_INLINE unsigned __vimin3_u32(unsigned a, unsigned b, unsigned c) { return min(min(a, b), c); }

EMULATOR_INLINE float __fadd_rn(float a, float b) { return a + b; }
EMULATOR_INLINE float __fsub_rn(float a, float b) { return a - b; }
EMULATOR_INLINE float __fmul_rn(float a, float b) { return a * b; }
EMULATOR_INLINE float __fdiv_rn(float a, float b) { return a / b; }
EMULATOR_INLINE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
EMULATOR_INLINE float __frcp_rn(float x) { return 1 / x; }
EMULATOR_INLINE float __fsqrt_rn(float x) { return sqrtf(x); }
EMULATOR_INLINE float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
EMULATOR_INLINE float rsqrtf(float x) { return __frsqrt_rn(x); }
EMULATOR_INLINE float __fdividef(float a, float b) { return a * emulator::flushed(1 / b); }
EMULATOR_INLINE float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
EMULATOR_INLINE float __fadd_ru(float a, float b) {
  const float sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
  return error > 0 ? nextafterf(sum, INFINITY) : sum;
}
EMULATOR_INLINE int __float2int_rn(float x) { return x != x ? 0 : fmin(fmax(rint(x), -0x1p31), 0x1p31 - 1); }
EMULATOR_INLINE unsigned __float2uint_rn(float x) { return fmin(fmax(rint(x), 0.), 0x1p32 - 1); }

// glibc declares these names for itself.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
