// Widens a stage's rows into registers, as the left operands of both products. A lane always takes
// neighbouring channels, which have one scale in every format.
#pragma once

#include "device/chunk.h"
#include "mla/narrow/operands.cuh"
#include "mla/transposed/storage.cuh"

namespace attngen::mla::transposed {

using narrow::bf16_channel, narrow::fp4_scale, narrow::fp8_scale, narrow::read_as;
using narrow::kRunChannels, narrow::Run, narrow::StoredRow, narrow::ToBf16;
using Fragments = uint32_t[kSlabChannels / kSliceChannels][4];  // 16 rows of a slab

// For S = Q Kᵀ: a run of one key as it is stored, so that it can be read well before it is widened.
template <class Config, bool kIsFp4>
class StoredRun {
 public:
  DEVICE StoredRun(StoredRow row, uint32_t channel) {
    if constexpr (kIsFp4) {
      const uint2 codes = read_as<uint2>(row + channel / 2);
      codes_ = {{codes.x, codes.y}}, scale_ = fp4_scale<Config>(row, channel);
    } else {
      const uint4 codes = read_as<uint4>(row + channel);
      codes_ = {{codes.x, codes.y, codes.z, codes.w}}, scale_ = fp8_scale<Config>(row, channel);
    }
  }

  // Four of its channels.
  DEVICE uint2 pairs(int quarter) const {
    if constexpr (kIsFp4) {
      const uint4 eight = ToBf16::nibbles(codes_.words[quarter / 2], scale_);
      return quarter % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y};
    } else {
      const auto scale = PairScale<Config::kHasV4Rows>::of(scale_, scale_);
      const uint4 plain = ToBf16::bytes<KvDtype::fp8>(codes_.words[quarter], 0);
      return {scale.times(plain.x), scale.times(plain.y)};
    }
  }

 private:
  Chunk codes_;
  std::conditional_t<kIsFp4, uint32_t, float> scale_;
};

// For O += P V: 8 channels of two keys, with a pair for each channel.
struct TwinRun {
  static constexpr int kChannels = 8;

  uint32_t pairs[kChannels];

  // One half of each word.
  DEVICE static uint32_t halves(uint32_t first, uint32_t second, int half) {
    return ptx::permute_bytes(first, second, half ? 0x7632 : 0x5410);
  }

  template <class Config>
  DEVICE static TwinRun from_bf16(StoredRow first, StoredRow second, uint32_t channel) {
    const Chunk a = read_as<Chunk>(bf16_channel<Config>(first, channel)),
                b = read_as<Chunk>(bf16_channel<Config>(second, channel));
    TwinRun run;
    UNROLL
    for (int i = 0; i < kChannels; ++i) run.pairs[i] = halves(a.words[i / 2], b.words[i / 2], i % 2);
    return run;
  }

  template <class Config>
  DEVICE static TwinRun from_fp8(StoredRow first, StoredRow second, uint32_t channel) {
    const uint2 a = read_as<uint2>(first + channel), b = read_as<uint2>(second + channel);
    const auto scales = PairScale<Config::kHasV4Rows>::of(fp8_scale<Config>(first, channel),
                                                          fp8_scale<Config>(second, channel));
    TwinRun run;
    UNROLL
    for (int i = 0; i < kChannels; ++i) {
      const uint32_t codes = i < 4 ? halves(a.x, b.x, i / 2) : halves(a.y, b.y, i / 2 - 2);
      run.pairs[i] =
          scales.times(ToBf16::byte_of_halves<KvDtype::fp8>(codes, i % 2, E4m3::widening(Dtype::bf16)));
    }
    return run;
  }

  template <class Config>
  DEVICE static TwinRun from_fp4(StoredRow first, StoredRow second, uint32_t channel) {
    constexpr uint32_t kSignExtending = 0xc480;
    const uint32_t a = read_as<uint32_t>(first + channel / 2), b = read_as<uint32_t>(second + channel / 2);
    const uint32_t scales = ToBf16::nibble_scales(ptx::permute_bytes(
        fp4_scale<Config>(first, channel), fp4_scale<Config>(second, channel), kSignExtending));
    const auto rest = PairScale<true>::of(ToBf16::kNibbleFactor, ToBf16::kNibbleFactor);
    TwinRun run;
    UNROLL
    for (int i = 0; i < kChannels; ++i)
      run.pairs[i] = rest.times(ToBf16::nibble_of_halves(halves(a, b, i / 4), i % 4, scales));
    return run;
  }
};

}  // namespace attngen::mla::transposed
