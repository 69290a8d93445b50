#include "host/checks/page_map.h"

#include <algorithm>
#include <climits>

namespace attngen {

PageMap check_page_map(const Tensor& cache, const Tensor& page_table, const int32_t* kv_starts,
                       int kept_tokens, int ring_size) {
  const int page_size = cache.size(-3);
  require(page_size > 0, cache.name(), " must have a page size of at least 1, got 0");
  PageMap map{};
  map.pages = cache.size(-4);
  map.page_size = Divisor::of(page_size);
  if (!page_table) return map;
  map.table = page_table.table();
  map.starts = kv_starts;
  map.capacity = int(std::min<int64_t>(int64_t{page_table.size(1)} * page_size, INT_MAX));
  if (ring_size == 0) return map;
  require(kept_tokens < ring_size && ring_size <= map.capacity, "ring_size must exceed kept_tokens, ",
          kept_tokens, ", and fit the page table's ", map.capacity, " slots, got ", ring_size);
  map.ring = {kept_tokens, Divisor::of(ring_size - kept_tokens)};
  return map;
}

}  // namespace attngen
