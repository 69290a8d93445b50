#pragma once

#include "attention/problem.h"
#include "host/kernel.h"

namespace attngen::attention {

inline Mask mask_of(const Problem& problem) {
  if (problem.window_left < kUnbounded) return Mask::window;
  return problem.window_right == 0           ? Mask::causal
         : problem.window_right < kUnbounded ? Mask::window
                                             : Mask::full;
}

// A slice of a packed V gets the same kernel as the whole, and only the whole is a size that a spec can list.
inline HeadDim size_in_a_spec(const Problem& problem) {
  const auto [qk, v] = problem.head_dim;
  const bool packed = problem.layout == Layout::packed_qkv || problem.layout == Layout::contiguous_q_kv;
  return {qk, packed && v == kSliceChannels ? greater(qk, v) : v};
}

inline bool has_sage_scales(const Problem& problem) {
  return problem.q_token_scales.data || problem.k_token_scales.data || problem.v_channel_scales;
}

// Whether an option goes by the position of each key, other than by bounding the visible ones.
inline bool has_rules_by_key(const Problem& problem) {
  return problem.alibi_slopes.data || problem.tree_mask.data || problem.mask.blocks.data ||
         problem.bias.data || problem.query_bias.data || problem.distance_bias.data || problem.variant.number;
}

// The call's value on each axis that the prefill and decode families share.
template <class Key>
Key dispatch_key(const Problem& problem) {
  Key key{};
  key.dtype = problem.dtype;
  key.head_dim = size_in_a_spec(problem);
  key.kv_dtype = problem.kv_dtype;
  key.layout = problem.layout;
  key.mask = mask_of(problem);
  key.alibi = problem.alibi_slopes.data;
  key.softcapping = problem.softcap != 0;
  key.return_softmax = problem.lse.data || problem.stats.data;
  key.sinks = problem.sinks.data;
  key.tree_mask = problem.tree_mask.data;
  key.beams = problem.cache_indirection.data;
  key.ring = problem.ring.kept || problem.ring.cycle.value;
  key.quantized_output = problem.output_format != OutputFormat::same;
  key.chunks = problem.chunk.value;
  key.key_ranges = problem.key_ranges.data;
  key.custom_mask = problem.mask.blocks.data;
  key.bias = problem.bias.data || problem.query_bias.data;
  key.distance_bias = problem.distance_bias.data;
  key.token_sinks = problem.token_sinks.data;
  key.key_blocks = problem.key_blocks.lists.data;
  key.fast_fp8 = problem.fast_fp8;
  key.skip_softmax =
      problem.skipping.prefill_factor || problem.skipping.decode_factor || problem.skipping.counts;
  key.variant = problem.variant.number;
  return key;
}

}  // namespace attngen::attention
