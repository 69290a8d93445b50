#include <algorithm>

#include "attngen/attention.h"
#include "binding/binding.h"

namespace attngen::binding {
namespace {

void read_window_side(Arguments& in, int32_t& has_side, int32_t& side) {
  const std::optional<int32_t> given = in.optional_integer("each side of window");
  has_side = given.has_value();
  side = given.value_or(0);
}

// In the C interface, zero asks for the default.
float read_scale(Arguments& in) {
  const std::optional<float> scale = in.optional_real("scale");
  if (scale == 0.f) throw Failure{"ValueError", "scale must be positive and finite, got 0"};
  return scale.value_or(0);
}

// Of a tensor of 8 or 16 bits: `count` entries of the axis that lies `from_end` before the end, from `first`
// on.
attngen_tensor narrowed(attngen_tensor view, int from_end, int64_t first, int64_t count) {
  const int axis = view.ndim - from_end;
  if (axis < 0 || view.ndim > ATTNGEN_MAX_DIMS || first < 0 || count < 0 || first + count > view.shape[axis])
    throw Failure{"ValueError", "a packed tensor must have the shape of its layout"};
  const int bytes = view.dtype == ATTNGEN_FP8_E4M3 || view.dtype == ATTNGEN_INT8 ? 1 : 2;
  if (view.data) view.data = static_cast<char*>(view.data) + first * view.strides[axis] * bytes;
  view.shape[axis] = count;
  return view;
}

// One part of [..., parts, heads, dim].
attngen_tensor unstacked(const attngen_tensor& stacked, int part) {
  attngen_tensor view = narrowed(stacked, 3, part, 1);
  --view.ndim;
  for (int axis = view.ndim - 2; axis < view.ndim; ++axis) {
    view.shape[axis] = view.shape[axis + 1];
    view.strides[axis] = view.strides[axis + 1];
  }
  return view;
}

// Packed tensors come whole, in the place of their first part: views made in Python cost microseconds.
void unpack(attngen_attention_params& p, int64_t kv_heads) {
  if (p.layout == ATTNGEN_LAYOUT_CONTIGUOUS_Q_KV) {
    p.v = unstacked(p.k, 1);
    p.k = unstacked(p.k, 0);
  } else if (p.layout == ATTNGEN_LAYOUT_PACKED_QKV && kv_heads == 0) {
    p.v = unstacked(p.q, 2);
    p.k = unstacked(p.q, 1);
    p.q = unstacked(p.q, 0);
  } else if (p.layout == ATTNGEN_LAYOUT_PACKED_QKV) {
    const int64_t heads = p.q.shape[std::clamp(p.q.ndim, 2, ATTNGEN_MAX_DIMS) - 2] - 2 * kv_heads;
    p.v = narrowed(p.q, 2, heads + kv_heads, kv_heads);
    p.k = narrowed(p.q, 2, heads, kv_heads);
    p.q = narrowed(p.q, 2, 0, heads);
  }
}

// A call that uses none of these leaves them out, since passing an argument takes time even if it is None.
void read_rare(Arguments& in, attngen_attention_params& p) {
  p.chunk_size = in.integer("chunk_size");
  p.key_ranges = in.tensor("key_ranges");
  p.mask_blocks = in.tensor("mask.blocks", ATTNGEN_UINT8);
  p.mask_block_tokens = in.integer("mask.block_size");
  p.mask_block_keys = in.integer("mask.block_size");
  p.mask_bits = in.tensor("mask.bits", ATTNGEN_UINT8);
  p.mask_keys = in.integer("mask.keys");
  p.bias = in.tensor("bias", ATTNGEN_UINT8);
  p.distance_bias = in.tensor("distance_bias");
  p.k_block_scales = in.block_scales("k_block_scales");
  p.v_block_scales = in.block_scales("v_block_scales");
  p.out_scale = in.tensor("out_scale");
  p.out_block_scales = in.block_scales("out_block_scales");
  p.tree_mask = in.tensor("tree_mask");
  p.cache_indirection = in.tensor("cache_indirection");
  p.kept_tokens = in.integer("kept_tokens");
  p.ring_size = in.integer("ring_size");
  p.key_blocks = in.tensor("key_blocks");
  p.query_key_blocks = in.tensor("query_key_blocks");
  p.key_block_size = in.integer("key_block_size");
}

// The result lasts until this thread's next call.
const attngen_variant* read_variant(Arguments& in) {
  thread_local struct {
    std::string name;
    std::vector<int32_t> ints;
    std::vector<float> floats;
    attngen_variant variant;
  } kept;
  auto& [name, ints, floats, variant] = kept;
  const std::string_view text = in.text("variant");
  name = text.substr(0, text.find(' '));  // the rest is for the CPU path
  const std::vector<attngen_tensor>& arrays = in.tensors("each array of variant");
  ints.resize(in.integer("variant"));
  for (int32_t& value : ints) value = in.integer("each int of variant");
  floats.resize(in.integer("variant"));
  for (float& value : floats) value = in.real("each float of variant");
  variant = {sizeof(variant), name.c_str(),       arrays.data(),    ints.data(),
             floats.data(),   int(arrays.size()), int(ints.size()), int(floats.size())};
  return &variant;
}

void read_precision(Arguments& in, attngen_attention_params& p) {
  p.q_scale = in.tensor("q_scale");
  p.q_token_scales = in.tensor("sage.q");
  p.k_token_scales = in.tensor("sage.k");
  p.v_channel_scales = in.tensor("sage.v");
  p.q_token_block = in.integer("sage.block_size");
  p.k_token_block = in.integer("sage.block_size");
  p.fast_fp8 = in.flag("fast_fp8");
  p.skip_prefill_factor = in.real("skip_softmax");
  p.skip_decode_factor = in.real("skip_softmax");
  p.skip_counts = in.tensor("skip_counts");
}

// In the order of the Python package's operations.
template <bool kApproximate>
void read(Arguments& in, attngen_attention_params& p) {
  p.q = in.tensor("q");
  p.k = in.tensor("k");
  p.v = in.tensor("v");
  p.layout = in.integer("layout");
  unpack(p, in.integer("kv_heads"));
  p.out = in.tensor("out");
  p.clears_unused_out = in.flag("owns_out");
  p.clears_unused_softmax = true;  // which Python always allocates
  p.lse = in.tensor("lse");
  p.stats = in.tensor("stats");
  p.causal = in.flag("causal");
  p.scale = read_scale(in);
  read_window_side(in, p.has_window_left, p.window_left);
  read_window_side(in, p.has_window_right, p.window_right);
  p.softcap = in.real("softcap");
  p.alibi_slopes = in.tensor("alibi_slopes");
  p.sinks = in.tensor("sinks");
  p.cu_seqlens_q = in.tensor("cu_seqlens_q");
  p.cu_seqlens_k = in.tensor("cu_seqlens_k");
  p.max_seqlen_q = in.integer("max_seqlen_q");
  p.q_lens = in.tensor("q_lens");
  p.kv_starts = in.tensor("kv_starts");
  p.kv_lens = in.tensor("kv_lens");
  p.batch_invariant = in.flag("batch_invariant");
  p.page_table = in.tensor("page_table");
  p.k_scale = in.tensor("k_scale");
  p.v_scale = in.tensor("v_scale");
  if (kApproximate) read_precision(in, p);
  if (in.has_more()) read_rare(in, p);
  if (in.has_more()) p.variant = read_variant(in);
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(attention, attngen::binding::read<false>)

// The same entry points under a second name, whose calls also carry what `read_precision` reads.
using attngen_approximate_attention_params = attngen_attention_params;
constexpr auto attngen_approximate_attention = attngen_attention;
constexpr auto attngen_approximate_attention_plan = attngen_attention_plan;
ATTNGEN_BIND(approximate_attention, attngen::binding::read<true>)
