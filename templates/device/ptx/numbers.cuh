// Pairs of 16-bit floats in one register (the first in the low half), and the fast special functions.
#pragma once

#include <cstdint>

#include "device/minifloat.h"
#include "device/options.h"

namespace attngen::ptx {

template <Dtype kDtype>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kDtype == Dtype::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE uint32_t pack_finite_fp16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Dtype kDtype>
DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kDtype == Dtype::fp16) {
    float2 values;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

template <Dtype kDtype>
DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (kDtype == Dtype::fp16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// SM80 has no bf16 multiply; adding -0 changes nothing.
template <Dtype kDtype>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kDtype>(a, b, 0x80008000u);
}

// It saturates.
DEVICE auto pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return E4m3::encode(low) | E4m3::encode(high) << 8;
#endif
}

DEVICE uint32_t pack_e4m3(float4 x) {
  const uint16_t low = pack_e4m3(x.x, x.y), high = pack_e4m3(x.z, x.w);
  uint32_t codes;
  asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(low), "h"(high));
  return codes;
}

// SM89 and later. Of two pairs, and it saturates.
DEVICE uint32_t pack_e4m3_from_fp16(uint32_t first, uint32_t second) {
  uint32_t codes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2; "
      "mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "r"(first), "r"(second));
  return codes;
}

// It saturates.
DEVICE auto pack_e5m2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return E5m2::encode(low) | E5m2::encode(high) << 8;
#endif
}

// SM89 and later. The sum of four e4m3 codes.
DEVICE float sum_e4m3(uint32_t codes) {
  uint32_t first, second;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high;}"
      : "=r"(first), "=r"(second)
      : "r"(codes));
  const float2 low = unpack<Dtype::fp16>(first), high = unpack<Dtype::fp16>(second);
  return (low.x + low.y) + (high.x + high.y);
}

// Each nibble of `selector` picks one of the eight bytes of (a, b); with its top bit set, that byte's sign.
DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
  return bytes;
}

DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within one unit in the last place. A true division would be a function call, which serialises wgmma.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One Newton step rounds the reciprocal of a normal number as a division would.
DEVICE float rounded_reciprocal(float x) {
  const float estimate = reciprocal(x);
  return fmaf(estimate, fmaf(-x, estimate, 1.f), estimate);
}

}  // namespace attngen::ptx
