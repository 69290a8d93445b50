// Joins the parts of the tiles that were split. A thread takes eight channels of a row.
#pragma once

#include "attention/parts/piece.cuh"
#include "attention/prefill/params.h"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::prefill {

using attention::Piece;

DEVICE Piece joined_parts(const SplitTile& split, int row, int channel) {
  const bool exists = row < split.tile.live_rows(split.rows) && channel < split.channels;
  const int part_floats = part_result_floats(split.rows, split.channels);
  const float *sums = split.results + row * split.channels + channel,
              *totals = split.results + split.rows * split.channels + 2 * row;
  return Piece::gather<4>(0, exists ? split.parts : 0, 1, [&](int part) {
    return Piece::load(totals + part * part_floats, sums + part * part_floats);
  });
}

template <class Config>
DEVICE void combine(const CombineParams& params) {
  constexpr int kRowThreads = Config::kDimV / 8, kTileThreads = Config::kRows * kRowThreads;
  static_assert(kTileThreads % kCombineThreads == 0);
  const int thread = blockIdx.x * kCombineThreads + threadIdx.x;
  const int row = thread % kTileThreads / kRowThreads, channel = thread % kRowThreads * 8;

  ptx::wait_for_previous_kernel();
  const SplitTile split = params.splits[thread / kTileThreads];
  if (split.parts == 0) return;
  joined_parts(split, row, channel).write_output<Config>(params.problem, split.tile, row, channel);
}

}  // namespace attngen::prefill
