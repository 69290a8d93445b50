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
      : bytes_(cache.rows.at(slot.page, slot.offset, 0)),
        exponents_(reinterpret_cast<uint8_t*>(cache.exponents.at(slot.page, slot.offset, 0))),
        format_(cache.format),
        scale_(scale) {}

  // The whole warp calls this, with chunks of the latent in the order of its lanes, or zeros past its end.
  DEVICE void store_latent(int index, const Chunk& chunk, bool exists) const {
    Channels real = Channels::from<kDtype>(chunk);
    if (format_ == Format::v4) real = Channels::from<Dtype::bf16>(real.to_chunk<Dtype::bf16>());
    const float scale = format_ == Format::packed ? scale_of_group<Packed::kGroupChunks>(real)
                        : format_ == Format::v4   ? scale_of_group<kV4GroupChunks>(real)
                                                  : scale_;
    if (!exists) return;
    if (format_ == Format::same || is_bf16(index)) return store_rest(index, chunk);
    at<uint64_t>(0, index) = real.times(__frcp_rn(scale)).to_fp8();
    if (format_ == Format::packed && index % Packed::kGroupChunks == 0) group_scale(index) = scale;
    if (format_ == Format::v4 && index % kV4GroupChunks == 0)
      exponents_[index / kV4GroupChunks] = uint8_t(bit_cast<uint32_t>(scale) >> 23);
  }

  // A chunk that shares no scale of its row's, such as one of k_pe.
  DEVICE void store_rest(int index, const Chunk& chunk) const {
    const Channels real = Channels::from<kDtype>(chunk);
    if (format_ == Format::same) {
      at<Chunk>(0, index) = chunk;
    } else if (format_ == Format::fp8) {
      at<uint64_t>(0, index) = real.times(__frcp_rn(scale_)).to_fp8();
    } else {
      bf16_chunk(index) = real.to_chunk<Dtype::bf16>();
      if (format_ == Format::v4 && index == kV4Fp8Chunks) exponents_[index / kV4GroupChunks] = 0;  // the pad
    }
  }

  DEVICE Chunk read(int index) const {
    if (format_ == Format::same) return at<Chunk>(0, index);
    if (is_bf16(index)) return Channels::from<Dtype::bf16>(Chunk(bf16_chunk(index))).to_chunk<kDtype>();
    const float scale = format_ == Format::packed ? group_scale(index)
                        : format_ == Format::v4
                            ? bit_cast<float>(uint32_t{exponents_[index / kV4GroupChunks]} << 23)
                            : scale_;
    return from_fp8(at<uint64_t>(0, index)).times(scale).template to_chunk<kDtype>();
  }

 private:
  static constexpr float kSmallestRange = 1e-4f;  // keeps a group of zeros from a scale of 0
  static constexpr int kV4GroupChunks = mla::V4Rows::kGroupChannels / Chunk::kChannels,
                       kV4Fp8Chunks = mla::V4Rows::kFp8Channels / Chunk::kChannels;

  template <class T>
  DEVICE T& at(int offset, int index) const {
    return reinterpret_cast<T*>(bytes_ + offset)[index];
  }

  // The last channels of either packed format.
  DEVICE bool is_bf16(int index) const {
    return format_ == Format::v4 ? index >= kV4Fp8Chunks
                                 : format_ == Format::packed && index >= Packed::kLatentChunks;
  }
  DEVICE Chunk& bf16_chunk(int index) const {
    return format_ == Format::v4 ? at<Chunk>(mla::V4Rows::kFp8Channels, index - kV4Fp8Chunks)
                                 : at<Chunk>(Packed::kRopeOffset, index - Packed::kLatentChunks);
  }

  DEVICE float& group_scale(int index) const {
    return at<float>(Packed::kScalesOffset, index / Packed::kGroupChunks);
  }

  // Rounded up to a power of two, which makes dequantising exact in 16 bits too.
  template <int kChunks>
  DEVICE static float scale_of_group(const Channels& real) {
    float largest = kSmallestRange;
    UNROLL
    for (const float value : real.values) largest = fmaxf(largest, fabsf(value));
    largest = ptx::reduce_lanes<kChunks>(largest, [](float a, float b) { return fmaxf(a, b); });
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
  uint8_t* exponents_;
  Format format_;
  float scale_;
};

}  // namespace attngen::mla_cache
