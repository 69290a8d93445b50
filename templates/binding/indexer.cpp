#include "attngen/index_cache.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// Each in the order of the Python package's operation.
void read_quantize(Arguments& in, attngen_indexer_quantize_params& p) {
  p.x = in.tensor("x");
  p.values = in.tensor("values");
  p.scales = in.tensor("scales");
}

void read_append(Arguments& in, attngen_indexer_append_params& p) {
  p.k = in.tensor("k");
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.slot_mapping = in.tensor("slot_mapping");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
}

void read_gather(Arguments& in, attngen_indexer_gather_params& p) {
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.page_table = in.tensor("page_table");
  p.cu_seqlens_k = in.tensor("cu_seqlens_k");
  p.values = in.tensor("values");
  p.scales = in.tensor("scales");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(indexer_quantize, attngen::binding::read_quantize)
ATTNGEN_BIND(indexer_append, attngen::binding::read_append)
ATTNGEN_BIND(indexer_gather, attngen::binding::read_gather)
