#pragma once

#include "device/minifloat.h"
#include "warp_model.h"

namespace attngen::ptx {

template <Dtype kDtype>
float half_of(uint32_t pair, int half) {
  const uint16_t bits = pair >> 16 * half;
  return kDtype == Dtype::fp16 ? float(bit_cast<_Float16>(bits)) : bit_cast<float>(uint32_t{bits} << 16);
}

// It truncates to bf16, which will do for results that are meant to be exact.
template <Dtype kDtype>
uint32_t pack(float low, float high) {
  const auto bits = [](float x) -> uint32_t {
    return kDtype == Dtype::fp16 ? bit_cast<uint16_t>(_Float16(x)) : bit_cast<uint32_t>(x) >> 16;
  };
  return bits(low) | bits(high) << 16;
}

template <Dtype kDtype>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto result = [&](int half) {
    return std::fma(half_of<kDtype>(a, half), half_of<kDtype>(b, half), half_of<kDtype>(c, half));
  };
  return pack<kDtype>(result(0), result(1));
}

template <Dtype kDtype>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<kDtype>(a, b, 0x80008000u);
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t{b} << 32 | a) >> selector % 8 * 8;
    result |= uint8_t(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

}  // namespace attngen::ptx
