// Sorts the list of each sequence for the prefill kernel: see SortedLists. A block of threads takes one list.
#pragma once

#include "attention/lists/params.h"
#include "device/ptx/warp.cuh"

namespace attngen::lists {

class Sorter {
 public:
  struct Storage {
    uint32_t listed[kSortThreads];  // a bit for each block
    int warp_counts[kSortThreads / 32];
  };

  DEVICE Sorter(const Problem& problem, Storage& storage)
      : problem_(problem),
        storage_(storage),
        kv_head_(blockIdx.x % problem.sorted_lists.heads),
        sequence_(attention::sequence_at(problem, blockIdx.x / problem.sorted_lists.heads)),
        sorted_(problem.sorted_lists.blocks(sequence_.index, kv_head_)) {}

  DEVICE void run(int decoded_tokens) {
    if (sequence_.q_rows <= decoded_tokens) return;
    const int blocks = block_count(problem_, sequence_);
    NO_UNROLL
    for (int first = 0; first < blocks; first += kBits) append(first, lesser(blocks - first, kBits));
    NO_UNROLL
    for (int i = threadIdx.x; i < count_; i += kSortThreads) check_pages(sorted_[i]);
    NO_UNROLL
    for (int token = threadIdx.x; token < sequence_.q_len; token += kSortThreads) {
      const KeySpan reach = attention::reach_of<attention::AnyConfig>(problem_, sequence_.prefix() + token);
      attention::listed_reach(problem_, sequence_, token, kv_head_) = {places_before(reach.first),
                                                                       places_before(reach.end)};
    }
    const bool is_bad = __syncthreads_or(is_bad_);
    if (threadIdx.x == 0) sorted_[-1] = is_bad ? -1 : places_before(sequence_.kv_len);
  }

 private:
  static constexpr int kBits = 32 * kSortThreads;

  // Appends those of `span` blocks that are listed.
  DEVICE void append(int first, uint32_t span) {
    storage_.listed[threadIdx.x] = 0;
    __syncthreads();
    const int32_t* list = list_of(problem_, sequence_, 0, kv_head_);
    NO_UNROLL
    for (int i = threadIdx.x; i < problem_.key_blocks.length; i += kSortThreads) {
      const uint32_t index = uint32_t(list[i]) - first, bit = 1u << index % 32;
      if (index < span && atomicOr(&storage_.listed[index / 32], bit) & bit)
        report(Demand::key_blocks, first + index);
    }
    __syncthreads();
    uint32_t mine = storage_.listed[threadIdx.x];
    const int through_mine = ptx::inclusive_sum(int(__popc(mine))), warp = threadIdx.x / 32;
    if (ptx::lane() == 31) storage_.warp_counts[warp] = through_mine;
    __syncthreads();
    const int of_warp = storage_.warp_counts[ptx::lane()], through_warp = ptx::inclusive_sum(of_warp);
    int32_t* next =
        sorted_ + count_ + ptx::broadcast(through_warp - of_warp, warp) + through_mine - __popc(mine);
    NO_UNROLL
    for (; mine; mine &= mine - 1) *next++ = first + 32 * threadIdx.x + __ffs(mine) - 1;
    count_ += ptx::broadcast(through_warp, 31);
    __syncthreads();
  }

  // A tile finds only the bad pages that it reads, but all queries of the list are to be spoiled.
  DEVICE void check_pages(int block) {
    const KeySpan keys = keys_in_use(problem_, sequence_, block);
    if (keys.first >= keys.end) return;
    const int last = problem_.page_size.quotient(sequence_.kv_first + keys.end - 1);
    NO_UNROLL
    for (int column = problem_.page_size.quotient(sequence_.kv_first + keys.first); column <= last;
         ++column) {
      const int page = problem_.page_table.at(sequence_.index, column);
      if (uint32_t(page) >= problem_.page_limit) report(Demand::page_table, page);
    }
  }

  // How many listed keys lie before this one.
  DEVICE int places_before(int key) const {
    const Divisor size = problem_.key_blocks.size;
    key = clamp(key, 0, sequence_.kv_len);
    const int block = size.quotient(key);
    int low = 0;
    NO_UNROLL
    for (int high = key ? count_ : 0; low < high;) {
      const int middle = (low + high) / 2;
      sorted_[middle] < block ? low = middle + 1 : high = middle;
    }
    return low * size.value + (low < count_ && sorted_[low] == block ? size.remainder(key) : 0);
  }

  DEVICE void report(Demand demand, int value) {
    problem_.alarm.raise(demand, sequence_.index, value);
    is_bad_ = true;
  }

  const Problem& problem_;
  Storage& storage_;
  const int kv_head_;
  const Sequence sequence_;
  int32_t* const sorted_;
  int count_ = 0;
  bool is_bad_ = false;
};

}  // namespace attngen::lists
