// Stores and reads one chunk of a row, in any format. Chunks count through the latent and then k_pe.
#pragma once

#include "device/channels.cuh"
#include "device/ptx/numbers.cuh"
#include "mla/cache/problem.h"

namespace attngen::mla_cache {

template <Dtype kDtype>
DEVICE Chunk nan_chunk() {
  const uint32_t pair = ptx::pack<kDtype>(NAN, NAN);
  return {{pair, pair, pair, pair}};
}

template <Dtype kDtype>
class Row {
 public:
  DEVICE Row(const Cache& cache, Slot slot, float scale)
      : bytes_(cache.rows.at(slot.page, slot.offset, 0)), format_(cache.format), scale_(scale) {}

  // The whole warp calls this for a packed latent, with the chunks in the order of its lanes.
  DEVICE void store(int index, const Chunk& chunk) const {
    const Channels real = Channels::from<kDtype>(chunk);
    if (format_ == Format::same) {
      at<Chunk>(0, index) = chunk;
    } else if (format_ == Format::fp8) {
      at<uint64_t>(0, index) = real.times(__frcp_rn(scale_)).to_fp8();
    } else if (index >= Packed::kLatentChunks) {
      at<Chunk>(Packed::kRopeOffset, index - Packed::kLatentChunks) = real.to_chunk<Dtype::bf16>();
    } else {
      const float scale = scale_of_group(real);
      at<uint64_t>(0, index) = real.times(__frcp_rn(scale)).to_fp8();
      if (index % Packed::kGroupChunks == 0) group_scale(index) = scale;
    }
  }

  DEVICE Chunk read(int index) const {
    if (format_ == Format::same) return at<Chunk>(0, index);
    if (format_ == Format::packed && index >= Packed::kLatentChunks) {
      const Chunk k_pe = at<Chunk>(Packed::kRopeOffset, index - Packed::kLatentChunks);
      return Channels::from<Dtype::bf16>(k_pe).to_chunk<kDtype>();
    }
    const float scale = format_ == Format::packed ? group_scale(index) : scale_;
    return from_fp8(at<uint64_t>(0, index)).times(scale).template to_chunk<kDtype>();
  }

 private:
  static constexpr float kSmallestRange = 1e-4f;  // keeps a group of zeros from a scale of 0

  template <class T>
  DEVICE T& at(int offset, int index) const {
    return reinterpret_cast<T*>(bytes_ + offset)[index];
  }

  DEVICE float& group_scale(int index) const {
    return at<float>(Packed::kScalesOffset, index / Packed::kGroupChunks);
  }

  // Rounded up to a power of two, which makes dequantising exact in 16 bits too.
  DEVICE static float scale_of_group(const Channels& real) {
    float largest = kSmallestRange;
    UNROLL
    for (const float value : real.values) largest = fmaxf(largest, fabsf(value));
    largest = ptx::reduce_lanes<Packed::kGroupChunks>(largest, [](float a, float b) { return fmaxf(a, b); });
    constexpr uint32_t kMantissa = (1 << 23) - 1;
    return bit_cast<float>((bit_cast<uint32_t>(largest * (1 / E4m3::kLargest)) + kMantissa) & ~kMantissa);
  }

  DEVICE static Channels from_fp8(uint64_t codes) {
    Channels channels;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      const uint32_t code = codes >> 8 * i & 0xff;
      channels.values[i] = (code & 0x7f) == 0x7f ? NAN : E4m3::decode(code);
    }
    return channels;
  }

  char* bytes_;
  Format format_;
  float scale_;
};

}  // namespace attngen::mla_cache
