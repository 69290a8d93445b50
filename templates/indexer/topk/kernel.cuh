// Exact top-k: finds where to cut a row, and then lists the keys above the cut in their own order.
#pragma once

#include <cstddef>

#include "device/ptx/dependent_launch.cuh"
#include "indexer/topk/cut.cuh"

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
  uint32_t warp_sums[kWarps];
  uint32_t tile_tally;  // packed, for the cluster's later blocks
  union {
    CutFinder finder;
    // A tile's chosen places, gathered to be written side by side. A smaller block has only part of it.
    uint16_t chosen[kTileScores];
  };
};
static_assert(offsetof(Storage, finder) + sizeof(CutFinder) <= kSpareBytes + kHistogramBytes);

// Writes one row of results.
class Listing {
 public:
  DEVICE Listing(const Problem& problem, int row, int first_key)
      : problem_(problem),
        row_(row),
        origin_(problem.relative ? 0 : first_key),
        sequence_(problem.pages.table.data ? problem.pages.sequence_of(row) : 0) {}

  // Fills the places from `first` to `end` with `origin` plus each of `tokens`.
  DEVICE void write(int first, int end, const uint16_t* tokens, int origin) {
    NO_UNROLL
    for (int i = threadIdx.x; i < end - first; i += blockDim.x) {
      const int token = origin + tokens[i], name = name_of(token);
      out()[first + i] = name;
      if (name < 0) lost_token_ = token;
    }
  }

  DEVICE void finish(int count) const {
    NO_UNROLL
    for (int64_t i = count + threadIdx.x; i < problem_.k; i += blockDim.x) out()[i] = -1;
    if (problem_.counts && threadIdx.x == 0) problem_.counts[row_] = count;
  }

  // A warp that met a token without a slot empties the whole row, once everyone's writes are done.
  DEVICE void empty_if_bad(Team team) const {
    if (!problem_.pages.table.data) return;
    __syncwarp();
    team.sync();
    const uint32_t finders = __ballot_sync(ptx::kAllLanes, lost_token_ >= 0);
    if (!finders) return;
    NO_UNROLL
    for (int64_t i = ptx::lane(); i < problem_.k; i += kWarpLanes) out()[i] = -1;
    if (ptx::lane() != __ffs(finders) - 1) return;
    if (problem_.counts) problem_.counts[row_] = 0;
    problem_.pages.report(sequence_, lost_token_, problem_.first_request + row_, problem_.alarm);
  }

 private:
  DEVICE int32_t* out() const { return problem_.out + row_ * problem_.out_stride; }
  DEVICE int name_of(int token) const {
    return problem_.pages.table.data ? problem_.pages.slot(sequence_, token) : origin_ + token;
  }

  const Problem& problem_;
  int row_, origin_, sequence_;
  int lost_token_ = -1;
};

// The lowest `count` of those that are set.
DEVICE uint32_t lowest_bits(uint32_t bits, int count) {
  if (count <= 0) return 0;
  NO_UNROLL
  while (__popc(bits) > count) bits ^= 0x80000000u >> __clz(bits);
  return bits;
}

DEVICE void list_bits(uint32_t bits, uint16_t* places) {
  NO_UNROLL
  for (places += __popc(bits); bits;) {
    const int highest = 31 - __clz(bits);
    *--places = threadIdx.x * kLaneScores + highest;
    bits ^= 1u << highest;
  }
}

template <bool kStreams>
DEVICE void run(const Problem& problem) {
  auto& storage = ptx::shared_storage<Storage>();
  const Split split = problem.split;
  const int row = split.blocks.quotient(blockIdx.x);
  storage.finder.clear();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const Range range = problem.range_of(row);
  const Team team =
      kStreams ? Team{1, 0} : Team{split.blocks_at_work(range.length), split.blocks.remainder(blockIdx.x)};
  if (team.member >= team.blocks) return;
  const int first = team.member * split.share.value;
  Tile<kStreams> tile(problem.format, problem.score(row, range.first_column + first),
                      lesser(range.length - first, split.share.value));
  const Cut cut = range.length <= problem.k ? Cut::from(kLowestRank)
                                            : storage.finder.find(tile, team, problem.format, problem.k);

  Listing listing(problem, row, range.first_key);
  Tally earlier;
  NO_UNROLL
  for (int i = 0; i < tile.tiles(); ++i) {
    uint32_t sure = 0, tied = 0;
    if (tile.move_to(i)) {
      sure = tile.bits_from(cut.sure);
      if (cut.ties) tied = tile.bits_from(cut.low) & ~sure;
    }
    const Sums sums = block_sums(Tally::packed(__popc(sure), __popc(tied)), storage.warp_sums);
    if (team.is_cluster()) {
      if (threadIdx.x == 0) storage.tile_tally = sums.all;
      team.sync();
      const uint32_t other =
          ptx::lane() < team.member ? ptx::read_in_block(storage.tile_tally, ptx::lane()) : 0;
      const Tally part = Tally{}.plus(other);
      earlier = {__reduce_add_sync(ptx::kAllLanes, part.sure), __reduce_add_sync(ptx::kAllLanes, part.tied)};
      ptx::cluster_arrive_relaxed();
    }
    const Tally before = earlier.plus(sums.before);
    const int first_place = earlier.chosen(cut);
    list_bits(sure | lowest_bits(tied, int(cut.ties - before.tied)),
              storage.chosen + before.chosen(cut) - first_place);
    __syncthreads();
    earlier = earlier.plus(sums.all);
    listing.write(first_place, earlier.chosen(cut), storage.chosen, first + i * kTileScores);
  }
  if (team.member == team.blocks - 1) listing.finish(earlier.chosen(cut));
  if (team.is_cluster()) ptx::cluster_wait();  // no block may leave while its memory is being read
  listing.empty_if_bad(team);
}

}  // namespace attngen::topk
