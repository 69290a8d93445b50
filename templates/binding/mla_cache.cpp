#include "attngen/mla_cache.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// Each function reads in the order of the Python package's operation.
void read_append(Arguments& in, attngen_mla_append_params& p) {
  p.latent = in.tensor("latent");
  p.k_pe = in.tensor("k_pe");
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.slot_mapping = in.tensor("slot_mapping");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.q_lens = in.tensor("q_lens");
  p.cache_scale = in.tensor("cache_scale");
  // Python passes a q_pe that is rotated in place as q_pe_out alone.
  p.q_pe = in.tensor("q_pe");
  const bool in_place = p.q_pe.dtype == ATTNGEN_ABSENT;
  (in_place ? p.q_pe : p.q_pe_out) = in.tensor(in_place ? "q_pe" : "q_pe_out");
  p.k_pe_out = in.tensor("k_pe_out");
  p.rope_cos = in.tensor("rope's cos");
  p.rope_sin = in.tensor("rope's sin");
  p.rope_interleaved = in.flag("rope_interleaved");
  p.positions = in.tensor("positions");
}

void read_load(Arguments& in, attngen_mla_load_params& p) {
  p.cache = in.tensor("cache", ATTNGEN_UINT8);
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.cache_scale = in.tensor("cache_scale");
  p.start = in.integer("start");
  p.out = in.tensor("out");
  p.cu_seqlens = in.tensor("cu_seqlens");
}

void read_prefix(Arguments& in, attngen_mla_prefix_params& p) {
  p.kv_lens = in.tensor("kv_lens");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.latent = in.tensor("latent");
  p.k = in.tensor("k");
  p.capacity = in.integer("capacity");
  p.max_prefix_tokens = in.integer("max_prefix_tokens");
  p.covered = in.integer("covered");
  p.prefix_lens = in.tensor("prefix_lens");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(mla_append, attngen::binding::read_append)
ATTNGEN_BIND(mla_load, attngen::binding::read_load)
ATTNGEN_BIND(mla_prefix, attngen::binding::read_prefix)
