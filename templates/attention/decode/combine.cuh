// Joins the parts of the tiles that the decode kernel split.
#pragma once

#include "attention/decode/params.h"
#include "attention/parts/piece.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::decode {

using attention::Piece;

// For a piece that holds all of the keys that this kernel attends. The whole warp calls this.
template <class Config>
DEVICE void deliver(const Params& params, const Piece& piece, const Tile& tile, int row, int channel) {
  const shared::Member member =
      params.schedule.members ? params.schedule.members[tile.sequence.index] : shared::Member{};
  if (member.keys == 0) return piece.write_output<Config>(params.problem, tile, row, channel);
  const attention::Query query = tile.query(row);
  const int token = member.first_token + query.token;
  if (row < tile.live_rows(Config::kRows))
    piece.save(params.own_results.total(token, query.head),
               params.own_results.sums(token, query.head) + channel, channel == 0);
}

// A block stands for one of the decode kernel's. Those that continued a tile share its rows, so the more
// parts it has, the more blocks join them. A crew of threads holds one row, and crews that have no row of
// their own share the parts of those that have.
template <class Config>
DEVICE void combine(const Params& params) {
  constexpr int kCrewThreads = Config::kDimV / 8, kCrews = kCombineThreads / kCrewThreads;
  __shared__ float4 exchange[kCombineThreads][3];
  const int crew = threadIdx.x / kCrewThreads, channel = threadIdx.x % kCrewThreads * 8;

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Partials& partials = params.partials;
  const Segment segment = partials.continued[blockIdx.x];
  if (segment.parts == 0) return;
  const int combiners = segment.parts - 1, combiner = segment.part - 1;
  const int opener = blockIdx.x - segment.part * params.schedule.team.value;
  const int rows = segment.tile.live_rows(Config::kRows);
  // At least a warp's worth, so that whole warps write the output.
  int rows_at_once = ceil_div(32, kCrewThreads);
  while (rows_at_once < kCrews && rows_at_once * combiners < rows) rows_at_once *= 2;
  const int row_bits = __ffs(rows_at_once) - 1, sharer = crew >> row_bits, sharers = kCrews >> row_bits;

  NO_UNROLL
  for (int first = combiner * rows_at_once; first < rows; first += combiners * rows_at_once) {
    const int row = first + (crew & rows_at_once - 1);
    Piece piece = Piece::gather<4>(sharer, row < rows ? segment.parts : 0, sharers, [&](int part) {
      const int64_t index = partials.row_index(opener + part * params.schedule.team.value, part == 0, row);
      return Piece::load(partials.totals + 2 * index, partials.sums + index * Config::kDimV + channel);
    });
    if (sharers > 1) {
      exchange[threadIdx.x][0] = {piece.total.max, piece.total.sum};
      exchange[threadIdx.x][1] = piece.low;
      exchange[threadIdx.x][2] = piece.high;
      __syncthreads();
      // With crews to spare, there is no second round.
      if (sharer > 0) return;
      piece = Piece::gather<4>(0, sharers, 1, [&](int other) {
        const float4* theirs = exchange[threadIdx.x + other * rows_at_once * kCrewThreads];
        return Piece::load(&theirs[0].x, &theirs[1].x);
      });
    }
    deliver<Config>(params, piece, segment.tile, row, channel);
  }
}

}  // namespace attngen::decode
