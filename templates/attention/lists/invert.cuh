// Turns the blocks of each query into the queries of each block, by a counting sort in shared memory. The
// order within a bucket, and that of the buckets, is left to chance: no result depends on either.
#pragma once

#include "attention/lists/params.h"
#include "attention/parts/bad_values.cuh"
#include "attention/parts/unused_rows.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::lists {

template <class Config>
class Inverter {
 public:
  static constexpr int kCounters = 8192;

  struct Storage {
    int counters[kCounters];  // each block's entries, and then the place of its next
    int next_entry;
  };

  DEVICE Inverter(const Params& params, Storage& storage)
      : params_(params),
        problem_(params.problem),
        inversion_(params.inversion),
        storage_(storage),
        kv_head_(blockIdx.x / sorters() % problem_.kv_heads),
        sequence_(attention::sequence_at(problem_, blockIdx.x / sorters() / problem_.kv_heads)) {}

  DEVICE void run() {
    ptx::let_next_kernel_start();
    const int sorter = blockIdx.x % sorters(), origin = first_token_of(problem_, sequence_);
    if (kv_head_ == 0 && sorter == 0) {
      NO_UNROLL
      for (int row = threadIdx.x; row < sequence_.q_rows; row += kSortThreads)
        inversion_.owners[origin + row] = sequence_.index + 1;
    }
    const Divisor window_tokens = inversion_.window_tokens;
    const int blocks = block_count(problem_, sequence_), end = origin + sequence_.q_len;
    const int span = lesser(ceil_div(blocks, params_.members), kCounters);
    NO_UNROLL
    for (int window = window_tokens.quotient(origin) + sorter / params_.members;
         window < window_tokens.ceiling(end); window += params_.teams) {
      const int start = window * window_tokens.value, first = greater(start, origin);
      const Share share = {window, first - origin, (first - start) * inversion_.length.value,
                           (lesser(start + window_tokens.value, end) - first) * inversion_.length.value};
      NO_UNROLL
      for (int block = sorter % params_.members * span; block < blocks; block += params_.members * span)
        sort(share, block, lesser(blocks - block, span));
    }
    if (threadIdx.x >= 32) return;
    if (kv_head_ == 0 && sorter == 0) attention::report_lengths_and_scales(problem_, sequence_.index);
    attention::sweep_unused_rows<Config>(problem_);
  }

 private:
  // The request's part of a window.
  struct Share {
    int window;
    int first_token;  // in the request
    int first_entry;  // in the window
    int entries;
  };

  DEVICE int sorters() const { return params_.teams * params_.members; }

  // Sorts the entries that name one of `span` blocks. They follow those that name a lower one.
  DEVICE void sort(const Share& share, int first_block, uint32_t span) {
    NO_UNROLL
    for (int i = threadIdx.x; i < span; i += kSortThreads) storage_.counters[i] = 0;
    if (threadIdx.x == 0)
      storage_.next_entry = share.window * inversion_.window_entries() + share.first_entry;
    __syncthreads();
    int lower = 0;
    for_each_entry(share, [&](uint32_t block, int) {
      lower += block < first_block;
      if (block - first_block < span) atomicAdd(&storage_.counters[block - first_block], 1);
    });
    lower = ptx::inclusive_sum(lower);
    if (ptx::lane() == 31) atomicAdd(&storage_.next_entry, lower);
    __syncthreads();
    NO_UNROLL
    for (int i = threadIdx.x; i - ptx::lane() < int(span); i += kSortThreads) {
      const int first = open_bucket(share, first_block + i, i < span ? storage_.counters[i] : 0);
      if (i < span) storage_.counters[i] = first;
    }
    __syncthreads();
    int* const entries = inversion_.entries_of(kv_head_);
    for_each_entry(share, [&](uint32_t block, int entry) {
      if (block - first_block < span) entries[atomicAdd(&storage_.counters[block - first_block], 1)] = entry;
    });
    __syncthreads();
  }

  template <class Action>
  DEVICE void for_each_entry(const Share& share, Action action) {
    constexpr int kLoadsAtOnce = 16;
    const char* const lists =
        reinterpret_cast<const char*>(list_of(problem_, sequence_, share.first_token, kv_head_));
    NO_UNROLL
    for (int first = threadIdx.x; first < share.entries; first += kLoadsAtOnce * kSortThreads) {
      uint32_t blocks[kLoadsAtOnce];
      UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int entry = first + i * kSortThreads, token = inversion_.length.quotient(entry);
        const char* list = lists + token * problem_.key_blocks.lists.token_stride;
        blocks[i] = entry < share.entries
                        ? reinterpret_cast<const int32_t*>(list)[entry - token * inversion_.length.value]
                        : -1;
      }
      UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i) action(blocks[i], share.first_entry + first + i * kSortThreads);
    }
  }

  // Gives the place of its first entry. One whole warp calls this, each lane for a block.
  DEVICE int open_bucket(const Share& share, int block, int count) {
    const uint32_t in_use = __ballot_sync(ptx::kAllLanes, count > 0);
    if (!in_use) return 0;
    const int rounds = count > 0 ? kLoadRounds + inversion_.rounds_of(count) : 0;
    const int all_entries = ptx::inclusive_sum(count), all_rounds = ptx::inclusive_sum(rounds);
    const int pass = inversion_.pass_of(share.window, kv_head_);
    // One addition for both, so that the buckets' rounds rise with their places.
    unsigned long long tally = 0;
    int first = 0;
    if (ptx::lane() == 31) {
      tally = atomicAdd(reinterpret_cast<unsigned long long*>(&inversion_.tallies[pass]),
                        static_cast<unsigned long long>(__popc(in_use)) << 32 | all_rounds);
      first = atomicAdd(&storage_.next_entry, all_entries);
    }
    first = ptx::broadcast(first, 31) + all_entries - count;
    const int first_round = ptx::broadcast(int(tally), 31) + all_rounds - rounds;
    const uint32_t place = ptx::broadcast(int(tally >> 32), 31) + __popc(in_use & (1u << ptx::lane()) - 1);
    // Only requests that overlap, by bad offsets, can run out of room.
    if (count > 0 && place < uint32_t(inversion_.pass_entries()))
      inversion_.buckets_of(pass)[place] = {sequence_.index, kv_head_, block, first, count, first_round};
    return first;
  }

  const Params& params_;
  const Problem& problem_;
  const Inversion& inversion_;
  Storage& storage_;
  const int kv_head_;
  const Sequence sequence_;
};

}  // namespace attngen::lists
