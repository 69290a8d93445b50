// Checks the arguments that say where tokens are in a paged cache, for the operations that write there.
#pragma once

#include "device/page_map.h"
#include "host/tensor.h"

namespace attngen {

struct Paging {
  const Tensor &page_table, &kv_starts;
  int kept_tokens, ring_size;
};

// `cache` is [..., pages, page_size, heads, dim]. Without a page table, the map knows only the cache's size.
PageMap check_page_map(const Tensor& cache, int batch, const Paging& paging);

}  // namespace attngen
