// Loads and stores of floats whose dtype is known only at run time, and the activation that all kernels
// share.
#pragma once

#include "device/channels.cuh"
#include "linear/elements.h"

namespace attngen::linear {

DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

DEVICE float2 unpack(Real dtype, uint32_t pair) {
  return dtype == Real::fp16 ? ptx::unpack<Dtype::fp16>(pair) : ptx::unpack<Dtype::bf16>(pair);
}

DEVICE float4 unpack(Real dtype, uint32_t first_pair, uint32_t second_pair) {
  const float2 low = unpack(dtype, first_pair), high = unpack(dtype, second_pair);
  return {low.x, low.y, high.x, high.y};
}

DEVICE uint32_t pack(Real dtype, float low, float high) {
  return dtype == Real::fp16 ? ptx::pack<Dtype::fp16>(low, high) : ptx::pack<Dtype::bf16>(low, high);
}

// One float on its way from memory. Neither fetching it nor a branch on its dtype waits for it, so the
// latencies of several overlap.
class Fetched {
 public:
  // Unless `wanted`, it is 0 and nothing is read.
  DEVICE Fetched(Real dtype, const char* address, bool wanted) : dtype_(dtype) {
    const auto* halves = reinterpret_cast<const uint16_t*>(address);
    if (wanted) low_ = halves[0], high_ = halves[dtype == Real::fp32];
  }
  DEVICE Fetched(const Reals& tensor, bool wanted, int a, int b = 0, int c = 0)
      : Fetched(tensor.dtype, tensor.address(a, b, c), wanted && tensor.data) {}
  Fetched() = default;

  DEVICE float value() const {
    const float wide = bit_cast<float>(high_ << 16 | (dtype_ == Real::fp32 ? low_ : 0));
    return dtype_ == Real::fp16 ? ptx::unpack<Dtype::fp16>(low_).x : wide;
  }

 private:
  Real dtype_ = Real::fp32;
  uint32_t low_ = 0, high_ = 0;
};

// Likewise, four neighbours at a multiple of their size.
class FetchedFour {
 public:
  DEVICE FetchedFour(Real dtype, const char* address, bool wanted) : dtype_(dtype) {
    const auto* halves = reinterpret_cast<const uint2*>(address);
    if (wanted) low_ = halves[0];
    if (wanted && dtype == Real::fp32) high_ = halves[1];
  }
  FetchedFour() = default;

  DEVICE float4 values() const {
    if (dtype_ != Real::fp32) return unpack(dtype_, low_.x, low_.y);
    return {bit_cast<float>(low_.x), bit_cast<float>(low_.y), bit_cast<float>(high_.x),
            bit_cast<float>(high_.y)};
  }

 private:
  Real dtype_ = Real::fp32;
  uint2 low_{}, high_{};
};

// Likewise, eight neighbours at a multiple of 16 bytes.
class FetchedChannels {
 public:
  DEVICE FetchedChannels(Real dtype, const char* address, bool wanted) : dtype_(dtype) {
    const auto* chunks = reinterpret_cast<const Chunk*>(address);
    if (wanted) first_ = chunks[0];
    if (wanted && dtype == Real::fp32) second_ = chunks[1];
  }

  DEVICE Channels values() const {
    if (dtype_ == Real::fp16) return Channels::from<Dtype::fp16>(first_);
    if (dtype_ == Real::bf16) return Channels::from<Dtype::bf16>(first_);
    Channels channels;
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i) {
      channels.values[i] = bit_cast<float>(first_.words[i]);
      channels.values[Chunk::kWords + i] = bit_cast<float>(second_.words[i]);
    }
    return channels;
  }

 private:
  Real dtype_;
  Chunk first_{}, second_{};
};

DEVICE void store_one(Real dtype, char* address, float value) {
  if (dtype == Real::fp32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) = uint16_t(pack(dtype, value, 0));
  }
}

// 0 if the tensor is absent.
DEVICE float load(const Reals& tensor, int a, int b = 0, int c = 0, int d = 0) {
  return Fetched(tensor.dtype, tensor.address(a, b, c, d), tensor.data).value();
}

}  // namespace attngen::linear
