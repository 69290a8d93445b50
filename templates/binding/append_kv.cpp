#include "attngen/append_kv.h"
#include "binding/binding.h"

namespace attngen::binding {
namespace {

// Each function reads in the order of the Python package's operation.
template <class Params>
void read_rope(Arguments& in, Params& p) {
  p.rope_cos = in.tensor("rope's cos");
  p.rope_sin = in.tensor("rope's sin");
  p.rope_interleaved = in.flag("rope_interleaved");
  p.positions = in.tensor("positions");
  for (int32_t& count : p.mrope_sections) count = in.integer("each of mrope_sections");
  p.mrope_interleaved = in.flag("mrope_interleaved");
}

void read_append(Arguments& in, attngen_append_kv_params& p) {
  p.k = in.tensor("k");
  p.v = in.tensor("v");
  p.k_cache = in.tensor("k_cache");
  p.v_cache = in.tensor("v_cache");
  p.page_table = in.tensor("page_table");
  p.kv_lens = in.tensor("kv_lens");
  p.slot_mapping = in.tensor("slot_mapping");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.q_lens = in.tensor("q_lens");
  p.kv_starts = in.tensor("kv_starts");
  p.kept_tokens = in.integer("kept_tokens");
  p.ring_size = in.integer("ring_size");
  p.k_scale = in.tensor("k_scale");
  p.v_scale = in.tensor("v_scale");
  p.k_block_scales = in.block_scales("k_block_scales");
  p.v_block_scales = in.block_scales("v_block_scales");
  // Python passes a q that is rotated in place as q_out alone, since a torch operator's q is only read.
  p.q = in.tensor("q");
  const bool in_place = p.q.dtype == ATTNGEN_ABSENT;
  (in_place ? p.q : p.q_out) = in.tensor(in_place ? "q" : "q_out");
  read_rope(in, p);
}

void read_rotate(Arguments& in, attngen_rotate_params& p) {
  p.x = in.tensor("x");
  p.out = in.tensor("out");
  read_rope(in, p);
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(append_kv, attngen::binding::read_append)
ATTNGEN_BIND(rotate, attngen::binding::read_rotate)
