// What the Hopper kernel is launched with.
#pragma once

#include "device/tensor_map.h"
#include "indexer/gapped_gemm/problem.h"

namespace attngen::gapped_gemm::hopper {

constexpr int kConsumers = 3, kConsumerRows = 64, kTileRows = kConsumers * kConsumerRows;
constexpr int kThreads = (kConsumers + 1) * 128;
constexpr int kStoreRows = 16, kStoreColumns = 64;  // of one TMA store

// A walk takes every `stride`-th tile of one strip of rows, so a block can keep those rows of A. Blocks that
// run together then read the same part of B, and write neighbouring parts of the output.
struct Walks {
  int strips, tiles_across, stride;

  // The stride that finishes soonest, if starting a walk costs as much as a tile.
  static constexpr Walks of(int rows, int columns, int blocks) {
    Walks best{ceil_div(rows, kTileRows), ceil_div(columns, kBlock), 1};
    for (Walks other = best; other.stride <= lesser(best.tiles_across, blocks); ++other.stride) {
      if (other.duration(blocks) < best.duration(blocks)) best = other;
    }
    return best;
  }
  constexpr int64_t duration(int blocks) const {
    return int64_t{ceil_div(count(), blocks)} * (ceil_div(tiles_across, stride) + 1);
  }

  HOST_DEVICE constexpr int count() const { return strips * stride; }
  HOST_DEVICE constexpr int first_row(int walk) const { return walk / stride * kTileRows; }
  HOST_DEVICE constexpr int first_tile(int walk) const { return walk % stride; }
};

struct Params {
  TensorMap a, b, out;
  Problem problem;
  Walks walks;
  bool stores_by_tma;
};

}  // namespace attngen::gapped_gemm::hopper
