#include "attngen/sage_quantize.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_sage_quantize_params& p) {
  p.q = in.tensor("q");
  p.k = in.tensor("k");
  p.v = in.tensor("v");
  p.q_out = in.tensor("q_out");
  p.k_out = in.tensor("k_out");
  p.v_out = in.tensor("v_out");
  p.q_token_scales = in.tensor("sage.q");
  p.k_token_scales = in.tensor("sage.k");
  p.v_channel_scales = in.tensor("sage.v");
  p.q_token_block = in.integer("block_size");
  p.k_token_block = in.integer("block_size");
  p.smooth_k = in.flag("smooth_k");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.cu_seqlens_k = in.tensor("cu_seqlens_k");
  p.q_lens = in.tensor("q_lens");
  p.kv_starts = in.tensor("kv_starts");
  p.kv_lens = in.tensor("kv_lens");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(sage_quantize, attngen::binding::read)
