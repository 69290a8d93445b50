// Joins the parts of the lanes that the decode kernel split.
#pragma once

#include "decode/piece.cuh"
#include "ptx/dependent_launch.cuh"

namespace attngen::decode {

// Every `stride`th part of a row, from `first` on.
template <class Config>
DEVICE Piece gather_parts(const Params& params, int opener, int parts, int first, int stride, int row,
                          int channel) {
  constexpr int kLoadsAtOnce = 5;
  const Partials& partials = params.partials;
  Piece piece;
  NO_UNROLL
  for (; first < parts; first += kLoadsAtOnce * stride) {
    Piece loaded[kLoadsAtOnce];
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int part = first + i * stride;
      if (part >= parts) continue;
      const int64_t index = partials.row_index(opener + part * params.schedule.team.value, part == 0, row);
      loaded[i] = Piece::load(partials.totals + 2 * index, partials.sums + index * Config::kDimV + channel);
    }
    UNROLL
    for (const Piece& other : loaded) piece.absorb(other);
  }
  return piece;
}

// `combiners` blocks share the rows of the lane that one decode block opened. A crew of threads holds one
// row, and crews that have no row of their own share the parts of those that have.
template <class Config>
DEVICE void combine(const Params& params) {
  constexpr int kCrewThreads = Config::kDimV / 8, kCrews = kCombineThreads / kCrewThreads;
  __shared__ float4 exchange[kCombineThreads][3];
  const int opener = blockIdx.x / params.combiners;
  const int crew = threadIdx.x / kCrewThreads, channel = threadIdx.x % kCrewThreads * 8;

  ptx::wait_for_previous_kernel();
  const Segment lane = params.partials.opened[opener];
  if (lane.parts == 0) return;
  const int rows = live_rows(lane.tile, Config::kRows);
  // At least a warp's worth, so that whole warps write the output.
  int rows_at_once = 32 / kCrewThreads;
  while (rows_at_once < kCrews && rows_at_once * params.combiners < rows) rows_at_once *= 2;
  const int sharer = crew / rows_at_once, sharers = kCrews / rows_at_once;

  NO_UNROLL
  for (int first = blockIdx.x % params.combiners * rows_at_once; first < rows;
       first += params.combiners * rows_at_once) {
    const int row = first + crew % rows_at_once;
    Piece piece =
        gather_parts<Config>(params, opener, row < rows ? lane.parts : 0, sharer, sharers, row, channel);
    if (sharers > 1) {
      exchange[threadIdx.x][0] = {piece.total.top, piece.total.sum};
      exchange[threadIdx.x][1] = piece.low;
      exchange[threadIdx.x][2] = piece.high;
      __syncthreads();
      // With crews to spare, there is no second round.
      if (sharer > 0) return;
      for (int other = 1; other < sharers; ++other) {
        const float4* theirs = exchange[threadIdx.x + other * rows_at_once * kCrewThreads];
        piece.absorb(Piece::load(&theirs[0].x, &theirs[1].x));
      }
    }
    piece.write_output<Config>(params.problem, lane.tile, row, channel);
  }
}

}  // namespace attngen::decode
