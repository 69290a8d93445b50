// Loads and stores of floats whose dtype is known only at run time.
#pragma once

#include "device/channels.cuh"
#include "linear/elements.h"

namespace attngen::linear {

DEVICE float2 unpack(Real dtype, uint32_t pair) {
  return dtype == Real::fp16 ? ptx::unpack<Dtype::fp16>(pair) : ptx::unpack<Dtype::bf16>(pair);
}

DEVICE uint32_t pack(Real dtype, float low, float high) {
  return dtype == Real::fp16 ? ptx::pack<Dtype::fp16>(low, high) : ptx::pack<Dtype::bf16>(low, high);
}

DEVICE float load_one(Real dtype, const char* address) {
  if (dtype == Real::fp32) return *reinterpret_cast<const float*>(address);
  return unpack(dtype, *reinterpret_cast<const uint16_t*>(address)).x;
}

DEVICE void store_one(Real dtype, char* address, float value) {
  if (dtype == Real::fp32) {
    *reinterpret_cast<float*>(address) = value;
  } else {
    *reinterpret_cast<uint16_t*>(address) = uint16_t(pack(dtype, value, 0));
  }
}

// 0 if the tensor is absent.
DEVICE float load(const Reals& tensor, int a, int b = 0, int c = 0, int d = 0) {
  return tensor.data ? load_one(tensor.dtype, tensor.address(a, b, c, d)) : 0;
}

// Eight neighbours at a multiple of 16 bytes.
DEVICE Channels load_channels(Real dtype, const char* address) {
  if (dtype == Real::fp32) return *reinterpret_cast<const Channels*>(address);
  const Chunk chunk = *reinterpret_cast<const Chunk*>(address);
  return dtype == Real::fp16 ? Channels::from<Dtype::fp16>(chunk) : Channels::from<Dtype::bf16>(chunk);
}

}  // namespace attngen::linear
