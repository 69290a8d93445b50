// Ends a segment. A first round adds up the sums of the block's squads. In a cluster, each block's part then
// lies in the space of its first squad, and a second round adds up those, with the rows shared out among all
// warps.
#pragma once

#include "attention/decode/combine.cuh"
#include "attention/decode/storage.cuh"
#include "attention/parts/bad_values.cuh"
#include "device/ptx/cluster.cuh"

namespace attngen::decode {

DEVICE bool is_clustered(const Params& params) { return ptx::kHasClusters && params.schedule.is_clustered; }

template <class Config>
class Join {
 public:
  DEVICE Join(const Params& params, Storage<Config>& storage, const Segment& segment)
      : params_(params), storage_(storage), segment_(segment) {}

  DEVICE void run() const {
    constexpr int kWarpRows = ceil_div(32, kRowThreads), kRowWarps = ceil_div(kRowThreads, 32);
    const int live = segment_.tile.live_rows(Config::kRows), channel = threadIdx.x % kRowThreads * 8;
    const bool opening = segment_.part == 0, has_cluster = is_clustered(params_) && segment_.parts > 1;
    if (!opening && threadIdx.x == 0 && !is_clustered(params_))
      params_.partials.continued[blockIdx.x] = segment_;
    constexpr int kRoundsAtOnce = Config::kHasRareOptions ? 1 : 2;  // one copy of the code, or two quick ones
#pragma unroll kRoundsAtOnce
    for (int of_blocks = 0; of_blocks < 2; ++of_blocks) {
      if (of_blocks && !has_cluster) return;
      const int sharers = of_blocks ? segment_.parts : 1,
                rank = of_blocks ? cluster_rank_once_all_are_done() : 0;
      NO_UNROLL
      for (int first = (ptx::uniform(threadIdx.x / 32) / kRowWarps * sharers + rank) * kWarpRows;
           first < live; first += sharers * kRowsAtOnce) {
        const int row = first + ptx::lane() / kRowThreads;
        const Piece piece =
            of_blocks ? sum_of_blocks(row, channel, row < live) : sum_of_squads(row, channel, row < live);
        if (of_blocks && kRoundsAtOnce > 1) {
          piece.write_output<Config>(params_.problem, segment_.tile, row, channel);
        } else if (of_blocks || segment_.parts == 1) {
          deliver<Config>(params_, piece, segment_.tile, row, channel);
        } else if (has_cluster) {
          __syncwarp();
          piece.save(storage_.total(0, row, channel), storage_.sums(0, row, channel),
                     Shared::within_warp(channel) == 0);
        } else if (row < live) {
          const Partials& partials = params_.partials;
          const int64_t index = partials.row_index(blockIdx.x, opening, row);
          piece.save(partials.totals + 2 * index, partials.sums + index * Config::kDimV + channel,
                     channel == 0);
        }
      }
    }
    if constexpr (ptx::kHasClusters) {
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();  // no block may leave while its memory is being read
    }
  }

 private:
  using Shared = Storage<Config>;
  static constexpr int kSquads = Shared::kWarps / Config::kSquadWarps;
  static constexpr int kRowThreads = Config::kDimV / 8, kRowsAtOnce = Config::kThreads / kRowThreads;
  static_assert(Config::kRows % kRowsAtOnce == 0);
  static constexpr int kClusterLoads = 8;

  DEVICE static int cluster_rank_once_all_are_done() {
    if constexpr (ptx::kHasClusters) return ptx::cluster_sync(), ptx::block_rank();
    return 0;
  }

  DEVICE Piece sum_of_squads(int row, int channel, bool exists) const {
    Piece piece = Piece::gather<lesser(kSquads, 4)>(0, exists ? kSquads : 0, 1, [&](int from) {
      return Piece::load(storage_.total(from, row, channel), storage_.sums(from, row, channel));
    });
    piece.total = attention::spoiled_with(segment_.tile, piece.total);
    return piece;
  }

  DEVICE Piece sum_of_blocks(int row, int channel, bool exists) const {
    if constexpr (ptx::kHasClusters) {
      return Piece::gather<kClusterLoads>(0, exists ? segment_.parts : 0, 1, [&](int rank) {
        return Piece::load(ptx::in_block(storage_.total(0, row, channel), rank),
                           ptx::in_block(storage_.sums(0, row, channel), rank));
      });
    }
    return {};
  }

  const Params& params_;
  Shared& storage_;
  const Segment& segment_;
};

}  // namespace attngen::decode
