// Joins the parts of the tiles that were split. A thread takes eight channels of a row.
#pragma once

#include "attention/parts/piece.cuh"
#include "attention/prefill/params.h"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::prefill {

template <class Config>
DEVICE void combine(const CombineParams& params) {
  constexpr int kRowThreads = Config::kDimV / 8, kTileThreads = Config::kRows * kRowThreads;
  static_assert(kTileThreads % kCombineThreads == 0);
  const int thread = blockIdx.x * kCombineThreads + threadIdx.x, index = thread / kTileThreads;
  const int row = thread % kTileThreads / kRowThreads, channel = thread % kRowThreads * 8;
  const Parts& parts = params.parts;
  const auto* results = reinterpret_cast<const PartResult<Config::kRows, Config::kDimV>*>(parts.results) +
                        index * parts.most.value;

  ptx::wait_for_previous_kernel();
  const int count = parts.counts[index];
  if (count <= 1) return;
  const Tile tile = parts.tiles[index];
  using attention::Piece;
  const Piece piece = Piece::gather<4>(0, row < tile.live_rows(Config::kRows) ? count : 0, 1, [&](int part) {
    return Piece::load(results[part].totals[row], &results[part].sums[row][channel]);
  });
  piece.write_output<Config>(params.problem, tile, row, channel);
}

}  // namespace attngen::prefill
