// Pools the groups that a call completes. The first `batch` teams, of a block or a cluster, each take a
// sequence's first groups, which may need tokens of earlier calls. Any other group has `ratio` new tokens, so
// the number of just one of its rows is a multiple of `ratio`, and there is a team for each such row.
#pragma once

#include "device/ptx/cluster.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ragged_search.cuh"
#include "pooling/entries.cuh"
#include "pooling/finish.cuh"
#include "pooling/state.cuh"

namespace attngen::pooling {

struct Storage {
  Row row;                   // in a cluster, only the first block's is used
  ptx::Mbarrier other_side;  // the first block expects the bytes that the second sends into its row
  // By crew. The launch leaves out those that it does not need.
  QuadMean means[kMostThreads * kMostLongSides];
};
static_assert(sizeof(Mean) == kMeanBytes);

struct Groups {
  Sequence sequence;
  int begin, end;
};

DEVICE int team_of(const Problem& problem) { return blockIdx.x >> problem.cluster_bits; }
DEVICE bool is_cluster(const Problem& problem) { return ptx::kHasClusters && problem.cluster_bits; }
DEVICE int member_of(const Problem& problem) { return is_cluster(problem) ? blockIdx.x % 2 : 0; }

DEVICE Share share_of(const Problem& problem) {
  const int crew = problem.crew.quotient(threadIdx.x), begin = crew * problem.crew_entries;
  const int channel =
      member_of(problem) * problem.side_channels + problem.crew.remainder(threadIdx.x) * kQuadChannels;
  return {begin, lesser(begin + problem.crew_entries, problem.entries()), crew,
          crew < problem.crews ? channel : problem.dim, problem.side_channels << problem.cluster_bits};
}

// Brings the first piece to L2 while the length is on its way, guessing that a group starts at the team's
// row. Each 16 threads ask for one line of each of its values and gates.
DEVICE void prefetch_first_piece(const Problem& problem, const Share& share, int team) {
  const int entry = share.begin + threadIdx.x % kPieceEntries;
  const int row = problem.first_position(greater(team - problem.batch, 0)) + entry;
  if (!problem.has_plain_pieces || uint32_t(row) >= uint32_t(problem.rows) || share.channel >= problem.dim)
    return;
  const char* start = problem.row_of(threadIdx.x / kPieceEntries % 2 ? problem.gates : problem.values, row);
  ptx::prefetch_to_l2(start + 2 * (share.channel + (entry >= problem.ratio.value) * problem.dim));
}

// The whole block calls this.
DEVICE void report_if_bad(const Problem& problem, int sequence) {
  const RaggedRows own = problem.rows_of(sequence);
  const int kv_len = problem.kv_lens[sequence], chunks = problem.dim / Channels::kCount;
  const Demand fault = problem.fault_of(own, kv_len);
  if (fault == Demand::met) return;
  if (threadIdx.x == 0) problem.alarm.raise(fault, sequence, own.is_bad ? own.bad_offset : kv_len);
  const Channels nans{{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}};
  NO_UNROLL
  for (int row = own.first; problem.out.data && row < own.first + own.count; ++row) {
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x)
      store_chunk(problem.row_of(problem.out, row), chunk, nans, problem.element);
  }
}

DEVICE int sequence_of(const Problem& problem, int row) {
  return problem.cu_seqlens ? owner_of(problem.cu_seqlens, problem.batch, problem.rows, row)
                            : problem.tokens.quotient(row);
}

DEVICE Groups find_groups(const Problem& problem, int team) {
  const bool takes_first = team < problem.batch;
  const int row = takes_first ? 0 : (team - problem.batch) * problem.ratio.value;
  const Sequence sequence = problem.sequence(takes_first ? team : sequence_of(problem, row));
  const int first = problem.ratio.quotient(greater(sequence.begin, 0)),
            end = problem.ratio.quotient(sequence.end);
  const int first_without_state =
      first + 1 + (problem.overlap && first * problem.ratio.value < sequence.begin);
  if (takes_first) return {sequence, first, lesser(first_without_state, end)};
  const int token = row - sequence.first_row;
  if (token < 0 || token >= sequence.end - sequence.begin) return {};
  const int group = problem.ratio.quotient(greater(sequence.begin + token, 0));
  return {sequence, greater(group, first_without_state), lesser(group + 1, end)};
}

// Whether the state has a page for each position from `begin` to the sequence's new tokens. The whole block
// calls this.
DEVICE bool has_state(const Problem& problem, const Sequence& sequence, int begin) {
  if (begin >= sequence.begin) return true;
  bool lacks_page = false;
  for (int i = threadIdx.x; i < sequence.begin - begin; i += blockDim.x)
    lacks_page |= !state_row(problem, sequence.index, begin + i);
  return !__syncthreads_or(lacks_page);
}

// Of the block's own channels. The whole block calls this.
DEVICE void join_crews(const Problem& problem, Storage& storage) {
  const int channels = problem.dim >> problem.cluster_bits, first = member_of(problem) * channels;
  NO_UNROLL
  for (int channel = first + threadIdx.x; channel < first + channels; channel += blockDim.x) {
    const QuadMean* quads = storage.means + channel / kQuadChannels;
    Mean mean;
#pragma unroll 4
    for (int crew = 0; crew < problem.crews; ++crew)
      mean.join(quads[crew * problem.dim / kQuadChannels].channels[channel % kQuadChannels]);
    storage.row.channels[channel] = mean.result();
  }
}

// Completes the first block's row. A barrier of the cluster would need a fence that waits for global memory.
DEVICE void gather_sides(const Problem& problem, Storage& storage, int phase) {
  if (member_of(problem) == 0) {
    if (threadIdx.x == 0) storage.other_side.arrive_expecting(problem.side_channels * sizeof(float));
    storage.other_side.wait(phase);
  } else if (threadIdx.x < problem.crew.value) {
    const uint32_t quad =
        ptx::shared_address(storage.row.channels + problem.side_channels + threadIdx.x * kQuadChannels);
    ptx::store_in_block(ptx::address_in_block(quad, 0), ptx::load_shared(quad),
                        ptx::address_in_block(storage.other_side.address(), 0));
  }
}

// The whole team calls this.
DEVICE void pool_group(const Problem& problem, const Sequence& sequence, int group, Share share, int phase) {
  auto& storage = ptx::shared_storage<Storage>();
  const bool finishes =
      member_of(problem) == 0 && threadIdx.x / kWarpLanes * kWarpLanes * Channels::kCount < problem.dim;
  if (is_cluster(problem)) ptx::cluster_arrive_relaxed();  // this block's row may be written
  const bool is_whole = has_state(problem, sequence, greater(problem.first_position(group), 0));
  if (!is_whole) share.end = share.begin;  // the mean of no entry is NaN
  const PageMap& map = problem.cache.page_map;
  const int page = finishes ? map.table.at(sequence.index, map.page_size.quotient(group)) : 0;
  if (member_of(problem) == 0) storage.row.fetch(problem, group);

  Entries(problem, sequence, group).pool(share, [&](uint32_t channel, const QuadMean& mean) {
    if (problem.crews == 1) {
      *reinterpret_cast<float4*>(storage.row.channels + channel) = mean.result();
    } else {
      storage.means[(share.crew * problem.dim + channel) / kQuadChannels] = mean;
    }
  });
  ptx::drain_copies();
  __syncthreads();
  if (problem.crews > 1) {
    join_crews(problem, storage);
    __syncthreads();
  }
  if (is_cluster(problem)) {
    ptx::cluster_wait();
    gather_sides(problem, storage, phase);
  }
  if (!finishes) return;
  if (is_whole && !map.has_page(page)) problem.alarm.raise(Demand::page_table, sequence.index, page);
  const int last_row = sequence.first_row + ((group + 1) * problem.ratio.value - 1 - sequence.begin);
  finish(problem, is_whole ? map.in_page(page, map.page_size.remainder(group)) : Slot{}, storage.row,
         problem.out.data ? problem.row_of(problem.out, last_row) : nullptr);
}

DEVICE void pool(const Problem& problem) {
  const int team = team_of(problem);
  if (blockIdx.x == 0) ptx::prefetch_to_l2(problem.kv_lens);  // ahead of all rows
  const Share share = share_of(problem);
  prefetch_first_piece(problem, share, team);
  ptx::let_next_kernel_start();
  if (is_cluster(problem) && threadIdx.x == 0) {
    ptx::shared_storage<Storage>().other_side.init(1);
    ptx::fence_barrier_init();
  }
  if (team < problem.batch) report_if_bad(problem, team);
  const Groups groups = find_groups(problem, team);
  NO_UNROLL
  for (int group = groups.begin; group < groups.end; ++group) {
    if (group > groups.begin) __syncthreads();  // the row before has been read
    pool_group(problem, groups.sequence, group, share, /*phase=*/(group - groups.begin) % 2);
  }

  // The first block of a cluster alone knows that both have read the state.
  if (team < problem.batch && member_of(problem) == 0 && problem.entries() > 1 && !problem.keepers.value)
    keep(problem, groups.sequence, 0, 1);
}

}  // namespace attngen::pooling
