#include "attngen/mla.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operations.
void read_mla(Arguments& in, attngen_mla_params& p) {
  p.q = in.tensor("q");
  p.q_rope = in.tensor("q_rope");
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.cache_rope = in.tensor("cache_rope", ATTNGEN_UINT8);
  p.out = in.tensor("out");
  p.lse = in.tensor("lse");
  p.stats = in.tensor("stats");
  p.scale = in.real("scale");
  p.cache_scale = in.tensor("cache_scale");
  p.sinks = in.tensor("sinks");
  p.softmax_omits_sinks = in.flag("softmax_omits_sinks");
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.causal = in.flag("causal");
  p.schedule = in.tensor("schedule");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.max_seqlen_q = in.integer("max_seqlen_q");
  if (!in.has_more()) return;
  p.indices = in.tensor("indices");
  p.counts = in.tensor("counts");
  p.extra_cache = in.tensor("extra_cache", ATTNGEN_UINT8);
  p.extra_indices = in.tensor("extra_indices");
  p.extra_counts = in.tensor("extra_counts");
  if (!in.has_more()) return;
  p.clears_out = in.flag("clears_out");
  p.clears_softmax = in.flag("clears_softmax");
}

void read_schedule(Arguments& in, attngen_mla_schedule_params& p) {
  p.kv_lens = in.tensor("kv_lens");
  p.schedule = in.tensor("schedule");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(mla, attngen::binding::read_mla)
ATTNGEN_BIND(mla_schedule, attngen::binding::read_schedule)
