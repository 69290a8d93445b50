// How the indexer stores rows of channels.
#pragma once

#include "device/options.h"
#include "device/page_map.h"

namespace attngen::indexer {

constexpr int kUsualChannels = 128;  // smaller heads are padded to this
constexpr int kWideChannels = 256;   // FP8 only, as FP4 has room for four scales
constexpr int kGroupChannels = 32;   // that share an FP4 scale
constexpr int kScaleBytes = 4;
constexpr int kPageUnit = 16;  // divides every page size

HOST_DEVICE constexpr int bytes_of(IndexFormat format, int channels) {
  return format == IndexFormat::fp4 ? channels / 2 : channels;
}

// Quantised rows, by (page or sequence, token, head).
struct Quantized {
  Rows values, scales;
};

}  // namespace attngen::indexer
