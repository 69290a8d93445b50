// Joins the parts of the lanes that the decode kernel split.
#pragma once

#include "decode/piece.cuh"
#include "ptx/dependent_launch.cuh"

namespace attngen::decode {

// A team of threads holds one row. A block takes some rows of the lane that one decode block opened, and the
// teams that it has to spare share those rows' parts.
template <class Config>
DEVICE void combine(const Params& params) {
  constexpr int kTeamThreads = Config::kDimV / 8, kTeams = kCombineThreads / kTeamThreads, kLoadsAtOnce = 4;
  __shared__ float4 exchange[kCombineThreads][3];
  const Partials& partials = params.partials;
  const int blocks_per_lane = ceil_div(partials.rows, params.combined_rows);
  const int opener = blockIdx.x / blocks_per_lane, first_row = blockIdx.x % blocks_per_lane * params.combined_rows;
  const int team = threadIdx.x / kTeamThreads, channel = threadIdx.x % kTeamThreads * 8;
  const int row = first_row + team % params.combined_rows;
  const int sharer = team / params.combined_rows, sharers = kTeams / params.combined_rows;

  ptx::wait_for_previous_kernel();
  const Segment lane = partials.opened[opener];
  if (lane.parts == 0) return;
  const int rows = live_rows(lane.tile, Config::kRows);
  if (first_row >= rows) return;

  Piece piece;
  NO_UNROLL for (int first = sharer; first < lane.parts && row < rows; first += kLoadsAtOnce * sharers) {
    Piece loaded[kLoadsAtOnce];
    UNROLL for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int part = first + i * sharers;
      const int64_t index = partials.row_index(opener + part, part == 0, row);
      if (part < lane.parts) {
        loaded[i] = Piece::load(partials.totals + 2 * index, partials.sums + index * Config::kDimV + channel);
      }
    }
    UNROLL for (const Piece& other : loaded) piece.absorb(other);
  }

  exchange[threadIdx.x][0] = {piece.total.top, piece.total.sum};
  exchange[threadIdx.x][1] = piece.low;
  exchange[threadIdx.x][2] = piece.high;
  __syncthreads();
  // Rows come in whole warps, so a warp is either all first sharers or none.
  if (sharer > 0) return;
  for (int other = 1; other < sharers; ++other) {
    const float4* theirs = exchange[threadIdx.x + other * params.combined_rows * kTeamThreads];
    piece.absorb(Piece::load(&theirs[0].x, &theirs[1].x));
  }
  piece.write_output<Config>(params.problem, lane.tile, row, channel);
}

}  // namespace attngen::decode
