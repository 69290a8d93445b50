#include "attngen/indexer.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// Each in the order of the Python package's operation.
void read_logits(Arguments& in, attngen_indexer_logits_params& p) {
  p.q = in.tensor("q");
  p.q_scales = in.tensor("q_scales");
  p.weights = in.tensor("weights");
  p.out = in.tensor("out");
  p.clean = in.flag("clean");
  p.k = in.tensor("k");
  p.k_scales = in.tensor("k_scales");
  p.starts = in.tensor("starts");
  p.ends = in.tensor("ends");
  p.compressed = in.flag("compressed");
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.indices = in.tensor("indices");
  p.schedule = in.tensor("schedule");
  p.whole_ranges = in.flag("whole_ranges");
  p.first_request = in.integer("first_request");
}

void read_schedule(Arguments& in, attngen_indexer_schedule_params& p) {
  p.kv_lens = in.tensor("kv_lens");
  p.indices = in.tensor("indices");
  p.out = in.tensor("out");
  p.next_n = in.integer("next_n");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(indexer_logits, attngen::binding::read_logits)
ATTNGEN_BIND(indexer_schedule, attngen::binding::read_schedule)
