// Exact top-k: finds a row's threshold, and then lists the keys that reach it in their own order.
#pragma once

#include <cstddef>

#include "device/ptx/dependent_launch.cuh"
#include "indexer/topk/radix_select.cuh"

namespace attngen::topk {

// Of scores above the threshold, which are all chosen, and of scores that tie at it.
struct Counts {
  uint32_t above = 0, tied = 0;

  // Those of one tile fit 16 bits each, so one sum serves both.
  DEVICE static uint32_t packed(uint32_t above, uint32_t tied) { return above | tied << 16; }
  DEVICE Counts plus(uint32_t packed) const { return {above + (packed & 0xffff), tied + (packed >> 16)}; }
  DEVICE int chosen(Threshold threshold) const { return above + lesser(tied, threshold.ties); }
};

struct Storage {
  uint32_t warp_sums[kWarps];
  uint32_t tile_counts;  // packed, for the cluster's later blocks
  union {
    RadixSelect select;
    // A tile's chosen places, gathered to be written side by side. A smaller block has only part of it.
    uint16_t chosen[kTileScores];
  };
};
static_assert(offsetof(Storage, select) + sizeof(RadixSelect) <= kSpareBytes + kHistogramBytes);

// Writes one row of results.
class RowWriter {
 public:
  DEVICE RowWriter(const Problem& problem, int row, int first_key)
      : problem_(problem),
        row_(row),
        origin_(problem.relative ? 0 : first_key),
        sequence_(problem.pages.table.data ? problem.pages.sequence_of(row) : 0) {}

  // Fills the places from `first` to `end` with `origin` plus each of `tokens`.
  DEVICE void write(int first, int end, const uint16_t* tokens, int origin) {
    NO_UNROLL
    for (int i = threadIdx.x; i < end - first; i += blockDim.x) {
      const int column = origin + tokens[i],
                token = problem_.blocks.data ? problem_.listed_key(row_, column) : column;
      const int result = token < 0 ? -1 : result_of(token);
      out()[first + i] = result;
      if (result < 0) lost_token_ = greater(lost_token_, token);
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
  DEVICE int result_of(int token) const {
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
  storage.select.clear();
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const Range range = problem.scores.range_of(row);
  const Team team =
      kStreams ? Team{1, 0} : Team{split.blocks_at_work(range.length), split.blocks.remainder(blockIdx.x)};
  if (team.member >= team.blocks) return;
  const int first = team.member * split.share.value;
  Tile<kStreams> tile(problem.scores.format, problem.scores.at(row, range.first_column + first),
                      lesser(range.length - first, split.share.value), problem.nan_is_highest);
  const Threshold threshold = range.length <= problem.k
                                  ? Threshold::from(kLowestFiniteBits)
                                  : storage.select.find(tile, team, problem.scores.format, problem.k);

  RowWriter writer(problem, row, range.first_key);
  Counts earlier;
  NO_UNROLL
  for (int i = 0; i < tile.tiles(); ++i) {
    // A bit for each of the thread's scores
    uint32_t above = 0, tied = 0;
    if (tile.move_to(i)) {
      above = tile.mask_from(threshold.above);
      if (threshold.ties) tied = tile.mask_from(threshold.low) & ~above;
    }
    // A token's place = the number of chosen ones before it, in this block and in the team's earlier ones
    const Sums sums = block_sums(Counts::packed(__popc(above), __popc(tied)), storage.warp_sums);
    if (team.is_cluster()) {
      if (threadIdx.x == 0) storage.tile_counts = sums.all;
      team.sync();
      const uint32_t other =
          ptx::lane() < team.member ? ptx::read_in_block(storage.tile_counts, ptx::lane()) : 0;
      const Counts part = Counts{}.plus(other);
      earlier = {__reduce_add_sync(ptx::kAllLanes, part.above), __reduce_add_sync(ptx::kAllLanes, part.tied)};
      ptx::cluster_arrive_relaxed();
    }
    const Counts before = earlier.plus(sums.before);
    const int first_place = earlier.chosen(threshold);
    list_bits(above | lowest_bits(tied, int(threshold.ties - before.tied)),
              storage.chosen + before.chosen(threshold) - first_place);
    __syncthreads();
    earlier = earlier.plus(sums.all);
    writer.write(first_place, earlier.chosen(threshold), storage.chosen, first + i * kTileScores);
  }
  if (team.member == team.blocks - 1) writer.finish(earlier.chosen(threshold));
  if (team.is_cluster()) ptx::cluster_wait();  // no block may leave while its memory is being read
  writer.empty_if_bad(team);
}

}  // namespace attngen::topk
