// Widens a stage's rows into registers. A lane takes a run of 16 neighbouring channels, which have one scale
// in every format.
#pragma once

#include "mla/gather.cuh"
#include "mla/narrow/storage.cuh"

namespace attngen::mla::narrow {

constexpr int kRunChannels = 16, kRunPairs = kRunChannels / 2;

template <class T>
DEVICE T read_as(const unsigned char* bytes) {
  return *reinterpret_cast<const T*>(bytes);
}

struct Run {
  uint32_t pairs[kRunPairs];

  DEVICE static Run of(uint4 low, uint4 high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  DEVICE static Run from_bf16(const unsigned char* run) {
    return of(read_as<uint4>(run), read_as<uint4>(run + 16));
  }

  template <class Config>
  DEVICE static Run from_fp8(const unsigned char* row, uint32_t channel) {
    using Layout = RowLayout<Config>;
    constexpr int kGroup = V4Rows::group_channels(Layout::kIsV4 ? V4Format::mixed : V4Format::fp8);
    const unsigned char* scales = row + Layout::kScalesOffset;
    const uint4 codes = read_as<uint4>(row + channel);
    const float real = Layout::kIsV3 ? read_as<float>(scales + channel / kPackedGroup * 4)
                                     : __uint_as_float(uint32_t{scales[channel / kGroup]} << 23);
    const auto scale = PairScale<Config::kHasV4Rows>::of(real, real);
    return of(scale.times(Widen<Dtype::bf16>::bytes<KvDtype::fp8>(codes.x, codes.y)),
              scale.times(Widen<Dtype::bf16>::bytes<KvDtype::fp8>(codes.z, codes.w)));
  }

  template <class Config>
  DEVICE static Run from_fp4(const unsigned char* row, uint32_t channel) {
    const uint2 codes = read_as<uint2>(row + channel / 2);
    const uint32_t scale = row[RowLayout<Config>::kScalesOffset + channel / kRunChannels];
    return of(Widen<Dtype::bf16>::nibbles(codes.x, scale), Widen<Dtype::bf16>::nibbles(codes.y, scale));
  }
};

}  // namespace attngen::mla::narrow
