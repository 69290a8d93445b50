// Widens a stage's rows into registers. A lane takes a run of 16 neighbouring channels, which have one scale
// in every format.
#pragma once

#include "mla/gather.cuh"
#include "mla/narrow/storage.cuh"

namespace attngen::mla::narrow {

constexpr int kRunChannels = 16, kRunPairs = kRunChannels / 2;

using StoredRow = const unsigned char*;
using ToBf16 = Widen<Dtype::bf16>;

template <class T>
DEVICE T read_as(const unsigned char* bytes) {
  return *reinterpret_cast<const T*>(bytes);
}

template <class Config>
DEVICE float fp8_scale(StoredRow row, uint32_t channel) {
  using Layout = RowLayout<Config>;
  constexpr int kGroup = V4Rows::group_channels(Layout::kIsV4 ? V4Format::mixed : V4Format::fp8);
  if (Layout::kIsV3) return read_as<float>(row + Layout::kScalesOffset + channel / kPackedGroup * 4);
  return __uint_as_float(uint32_t{row[Layout::kScalesOffset + channel / kGroup]} << 23);
}

template <class Config>
DEVICE uint32_t fp4_scale(StoredRow row, uint32_t channel) {
  return row[RowLayout<Config>::kScalesOffset + channel / V4Rows::group_channels(V4Format::fp4)];
}

// Where a row has one of the channels that it keeps in bf16.
template <class Config>
DEVICE StoredRow bf16_channel(StoredRow row, uint32_t channel) {
  using Layout = RowLayout<Config>;
  return row + (Layout::kIsV3 ? kPackedRopeOffset : Layout::kFp8Channels) +
         2 * (channel - Layout::kFp8Channels);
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
  DEVICE static Run from_fp8(StoredRow row, uint32_t channel) {
    const uint4 codes = read_as<uint4>(row + channel);
    const float real = fp8_scale<Config>(row, channel);
    const auto scale = PairScale<Config::kHasV4Rows>::of(real, real);
    return of(scale.times(ToBf16::bytes<KvDtype::fp8>(codes.x, codes.y)),
              scale.times(ToBf16::bytes<KvDtype::fp8>(codes.z, codes.w)));
  }

  template <class Config>
  DEVICE static Run from_fp4(StoredRow row, uint32_t channel) {
    const uint2 codes = read_as<uint2>(row + channel / 2);
    const uint32_t scale = fp4_scale<Config>(row, channel);
    return of(ToBf16::nibbles(codes.x, scale), ToBf16::nibbles(codes.y, scale));
  }
};

}  // namespace attngen::mla::narrow
