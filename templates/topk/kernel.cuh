// Exact top-k: finds where to cut a row, and then lists the keys above the cut in their own order.
#pragma once

#include "ptx/dependent_launch.cuh"
#include "topk/cut.cuh"

namespace attngen::topk {

// Scores that are chosen for sure, and scores that tie at the cut.
struct Tally {
  uint32_t sure = 0, tied = 0;

  // Those of one tile fit 16 bits each, so one sum serves both.
  DEVICE static uint32_t packed(uint32_t sure, uint32_t tied) { return sure | tied << 16; }
  DEVICE Tally plus(uint32_t packed) const { return {sure + (packed & 0xffff), tied + (packed >> 16)}; }
  DEVICE int chosen(Cut cut) const { return sure + lesser(tied, cut.ties); }
};

struct Storage {
  CutFinder finder;
  uint32_t warp_sums[2][kWarps];
  uint32_t tile_tally;  // packed, for the cluster's later blocks
};

// Writes one row of results.
class Listing {
 public:
  DEVICE Listing(const Problem& problem, int row, int first_key)
      : problem_(problem),
        row_(row),
        origin_(problem.relative ? 0 : first_key),
        sequence_(problem.pages.table.data ? problem.pages.sequence_of(row) : 0) {}

  // Bit i stands for `token + i`.
  DEVICE void add(uint32_t sure, uint32_t tied, int token, Tally before, Cut cut) const {
    int32_t* place = out() + before.chosen(cut);
    int ties_left = cut.ties - before.tied;
    for (uint32_t rest = ties_left > 0 ? sure | tied : sure; rest; rest &= rest - 1) {
      const int bit = __ffs(rest) - 1;
      if (sure >> bit & 1 || ties_left-- > 0) *place++ = name_of(token + bit);
    }
  }

  DEVICE void finish(int count) const {
    for (int64_t i = count + threadIdx.x; i < problem_.k; i += kThreads) out()[i] = -1;
    if (problem_.counts && threadIdx.x == 0) problem_.counts[row_] = count;
  }

 private:
  DEVICE int32_t* out() const { return problem_.out + row_ * problem_.out_stride; }
  DEVICE int name_of(int token) const {
    return problem_.pages.table.data ? problem_.pages.slot(sequence_, token) : origin_ + token;
  }

  const Problem& problem_;
  int row_, origin_, sequence_;
};

DEVICE void run(const Problem& problem) {
  auto& storage = ptx::shared_storage<Storage>();
  const Split split = problem.split;
  const int row = blockIdx.x / split.blocks;
  storage.finder.clear();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const Range range = problem.range_of(row);
  const Team team{split.blocks_at_work(range.length), int(blockIdx.x % split.blocks)};
  if (team.member >= team.blocks) return;
  const int first = team.member * split.share;
  Tile tile(problem.format, problem.score(row, range.first_column + first),
            lesser(range.length - first, split.share));
  const Cut cut = range.length <= problem.k ? Cut::from(kLowestRank)
                                            : storage.finder.find(tile, team, problem.format, problem.k);

  const Listing listing(problem, row, range.first_key);
  Tally earlier;
  NO_UNROLL
  for (int i = 0; i < tile.tiles(); ++i) {
    uint32_t sure = 0, tied = 0;
    if (tile.move_to(i)) {
      sure = tile.bits_from(cut.sure);
      if (cut.ties) tied = tile.bits_from(cut.low) & ~sure;
    }
    const Sums sums = block_sums(Tally::packed(__popc(sure), __popc(tied)), storage.warp_sums[i % 2]);
    if (team.blocks > 1) {
      if (threadIdx.x == 0) storage.tile_tally = sums.all;
      team.sync();
      const uint32_t other = ptx::lane() < team.member ? team.read(storage.tile_tally, ptx::lane()) : 0;
      const Tally part = Tally{}.plus(other);
      earlier = {__reduce_add_sync(ptx::kAllLanes, part.sure), __reduce_add_sync(ptx::kAllLanes, part.tied)};
      team.sync();  // no block leaves while its memory is being read
    }
    listing.add(sure, tied, first + i * kTileScores + threadIdx.x * kLaneScores, earlier.plus(sums.before),
                cut);
    earlier = earlier.plus(sums.all);
  }
  if (team.member == team.blocks - 1) listing.finish(earlier.chosen(cut));
}

}  // namespace attngen::topk
