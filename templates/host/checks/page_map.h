// Says where tokens are in a paged cache, from arguments whose declared checks have passed.
#pragma once

#include "device/page_map.h"
#include "host/tensor.h"

namespace attngen {

// `cache` is [..., pages, page_size, heads, dim]. Without a page table, the map knows only the cache's size.
PageMap check_page_map(const Tensor& cache, const Tensor& page_table, const int32_t* kv_starts = nullptr,
                       int kept_tokens = 0, int ring_size = 0);

}  // namespace attngen
