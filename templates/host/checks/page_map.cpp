#include "host/checks/page_map.h"

#include <algorithm>
#include <climits>

namespace attngen {

PageMap check_page_map(const Tensor& cache, int batch, const Paging& paging) {
  const auto& [page_table, kv_starts, kept, ring_size] = paging;
  const int page_size = cache.size(-3);
  require(page_size > 0, cache.name(), " must have a page size of at least 1, got 0");
  require(kept == 0 || ring_size != 0, "kept_tokens needs ring_size");
  require(ring_size == 0 || page_table, "ring_size needs a page table");
  kv_starts.only_with(bool(page_table), "a page table")
      .only_with(ring_size == 0, "a cache without ring_size");

  PageMap map{};
  map.pages = cache.size(-4);
  map.page_size = Divisor::of(page_size);
  if (!page_table) return map;
  map.table = page_table.index_table({batch, Shape::kAny}, "[batch, pages]");
  map.starts = kv_starts.indices({batch}, "[batch]");
  map.capacity = int(std::min<int64_t>(int64_t{page_table.size(1)} * page_size, INT_MAX));
  if (ring_size == 0) return map;
  require(kept >= 0, "kept_tokens must be at least 0, got ", kept);
  require(kept < ring_size && ring_size <= map.capacity, "ring_size must exceed kept_tokens, ", kept,
          ", and fit the page table's ", map.capacity, " slots, got ", ring_size);
  map.ring = {kept, Divisor::of(ring_size - kept)};
  return map;
}

}  // namespace attngen
