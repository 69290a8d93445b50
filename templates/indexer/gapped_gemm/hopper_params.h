// What the Hopper kernels are launched with.
#pragma once

#include "device/tensor_map.h"
#include "indexer/gapped_gemm/problem.h"

namespace attngen::gapped_gemm::hopper {

constexpr int kConsumers = 3, kConsumerRows = 64, kTileRows = kConsumers * kConsumerRows;
constexpr int kThreads = (kConsumers + 1) * 128;
constexpr int kHeldBlocks = 4;                      // the k-blocks of A that a block has room for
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

namespace paired {

constexpr int kBlocks = 2, kConsumers = 2, kThreads = (kConsumers + 1) * 128;
constexpr int kSide = kBlocks * kBlock;  // of a pair's square of D

// The squares are counted down the columns of a few strips, so those that run together share A and B in L2.
struct Squares {
  struct Corner {
    int row, column;
  };

  int down, across;

  static constexpr Squares of(int rows, int columns) {
    return {ceil_div(rows, kSide), ceil_div(columns, kSide)};
  }

  HOST_DEVICE constexpr int count() const { return down * across; }
  template <int kStrips>
  HOST_DEVICE constexpr Corner at(int index) const {
    const int first_strip = index / (kStrips * across) * kStrips, rest = index - first_strip * across;
    const int strips = lesser(kStrips, down - first_strip);
    return {(first_strip + rest % strips) * kSide, rest / strips * kSide};
  }
};

// Where A cannot stay in shared memory, lone blocks wait for L2 once they fill the card. Pairs have no room
// for a scale for each column, and need two tiles of rows.
constexpr bool is_faster(const Problem& problem, int blocks) {
  if (problem.blocks <= kHeldBlocks || problem.has_column_scales || blocks < kBlocks) return false;
  const int rows = problem.a.rows, columns = problem.b.rows;
  const int lone_waves = ceil_div(ceil_div(rows, kTileRows) * ceil_div(columns, kBlock), blocks);
  return rows > kTileRows && lone_waves > 1 &&
         ceil_div(Squares::of(rows, columns).count(), blocks / kBlocks) <= lone_waves;
}

}  // namespace paired

struct Params {
  TensorMap a, b, out;
  Problem problem;
  Walks walks;  // of lone blocks
  paired::Squares squares;
  bool stores_by_tma;
};

}  // namespace attngen::gapped_gemm::hopper
