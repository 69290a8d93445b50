// Finds the groups of a batch. Rows of a page table make a tree: two that differ in one page differ in all
// later ones. Each request joins the branch that saves it the most. A block stands for a request, and a
// thread for another.
#pragma once

#include <climits>

#include "attention/shared/params.h"

namespace attngen::shared {

class Finder {
 public:
  struct Storage {
    int common[kMostRequests];
    unsigned long long best;  // a saving, above a number of pages
    int first, second;
  };

  DEVICE Finder(const FindParams& params, Storage& storage) : params_(params), storage_(storage) {}

  DEVICE void run() {
    const int request = blockIdx.x;
    if (params_.batch > kMostRequests) return claim(-1, 0);
    if (threadIdx.x == 0) storage_.best = 0, storage_.first = request, storage_.second = INT_MAX;
    const int common = storage_.common[threadIdx.x] = common_pages(request, threadIdx.x);
    __syncthreads();
    if (common) atomicMax(&storage_.best, uint64_t(saving(common)) << 32 | common);
    __syncthreads();
    const int pages = int(storage_.best);
    if (pages == 0) return claim(-1, 0);

    // Nested groups have the same first request. The first to part from it here names this group alone.
    if (common >= pages) atomicMin(&storage_.first, int(threadIdx.x));
    __syncthreads();
    if (common_pages(storage_.first, threadIdx.x) == pages) atomicMin(&storage_.second, int(threadIdx.x));
    __syncthreads();
    storage_.second == INT_MAX ? claim(-1, 0) : claim(storage_.second, pages * params_.page_size.value);
  }

 private:
  // A request's last key is its own.
  DEVICE int full_pages(int request) const {
    return lesser(params_.page_size.quotient(greater(params_.kv_lens[request], 1) - 1), params_.width);
  }

  // 0 for too few.
  DEVICE int common_pages(int request, int other) const {
    if (other == request || other >= params_.batch) return 0;
    const auto is_common = [&](int pages) {
      return params_.page_table.at(request, pages - 1) == params_.page_table.at(other, pages - 1);
    };
    int least = params_.page_size.ceiling(kFewestKeys), most = lesser(full_pages(request), full_pages(other));
    if (most < least || !is_common(least)) return 0;
    NO_UNROLL
    while (least < most) {
      const int middle = (least + most + 1) / 2;
      is_common(middle) ? least = middle : most = middle - 1;
    }
    return least;
  }

  // The keys that each member of the group is spared.
  DEVICE int saving(int pages) const {
    int members = 1;
    for (int other = 0; other < params_.batch; ++other) members += storage_.common[other] >= pages;
    const int keys = pages * params_.page_size.value;
    return keys - keys / members;
  }

  DEVICE void claim(int group, int keys) const {
    if (threadIdx.x < 2)
      params_.claims[blockIdx.x * params_.claim_stride + threadIdx.x] = threadIdx.x ? keys : group;
  }

  const FindParams& params_;
  Storage& storage_;
};

}  // namespace attngen::shared
