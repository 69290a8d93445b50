#include "attention/precision_checks.h"

#include <cmath>

namespace attngen::attention {
namespace {

constexpr const char* kNarrowQueries = "an FP8 or INT8 q";

void check_q_scale(const Tensor& scale, Problem& problem) {
  scale.only_with(is_8_bit(problem.dtype), kNarrowQueries);
  const bool by_kv_head = scale.ndim() > 0 && scale.size(-1) == problem.kv_heads;
  problem.q_scale = scale.scales(problem.batch, by_kv_head ? problem.kv_heads : problem.heads);
  problem.heads_per_q_scale = Divisor::of(by_kv_head ? problem.heads / problem.kv_heads : 1);
}

const Tensor& require_sage_call(const Tensor& scales, const Problem& problem) {
  scales.only_with(is_8_bit(problem.dtype), kNarrowQueries);
  require(!problem.page_table.data, scales.name(), " and page_table exclude each other, got both");
  return scales.require_dtype({ATTNGEN_FP32});
}

struct TokenAxis {
  bool ragged;
  int tokens, heads;
};

TokenScales token_scales(const Tensor& scales, int block, TokenAxis axis, const Problem& problem) {
  if (!scales) {
    require(!block, "a size in sage.block_size needs ", scales.name());
    return {};
  }
  require_sage_call(scales, problem);
  require(block > 0, "sage.block_size must be at least 1 for ", scales.name(), ", got ", block);
  block = lesser(block, kUnbounded);
  const Shape shape =
      (axis.ragged ? Shape{} : Shape{problem.batch}).with({axis.heads, ceil_div(axis.tokens, block)});
  scales.require_shape(shape, axis.ragged ? "[heads, blocks]" : "[batch, heads, blocks]").require_rows(4);
  return {scales.data<float>(), axis.ragged ? 0 : scales.stride(0), scales.stride(-2), Divisor::of(block)};
}

void check_channel_scales(const Tensor& scales, Problem& problem) {
  if (!scales) return;
  require_sage_call(scales, problem);
  const bool by_sequence = scales.ndim() == 3;
  const Shape shape =
      (by_sequence ? Shape{problem.batch} : Shape{}).with({problem.kv_heads, problem.head_dim.v});
  scales.require_shape(shape, by_sequence ? "[batch, kv_heads, dim_v]" : "[kv_heads, dim_v]").require_rows();
  problem.v_channel_scales = scales.data<float>();
  problem.v_channel_stride = scales.stride(-2);
  problem.v_channel_batch_stride = by_sequence ? scales.stride(0) : 0;
}

Skipping skipping(float prefill_factor, float decode_factor, const Tensor& counts) {
  for (const float factor : {prefill_factor, decode_factor})
    require(std::isfinite(factor) && factor >= 0, "skip_softmax must be finite and at least 0, got ", factor);
  counts.only_with(prefill_factor || decode_factor, "a positive factor in skip_softmax");
  counts.require_dtype({ATTNGEN_INT64}).require_shape({2}, "[total, skipped]").require_rows(8);
  return {prefill_factor, decode_factor, counts.data<unsigned long long>()};
}

}  // namespace

void check_precision(const attngen_attention_params& params, const TensorReader& read, Problem& p) {
  check_q_scale(read.optional("q_scale", params.q_scale), p);
  p.q_token_scales = token_scales(read.optional("sage.q", params.q_token_scales), params.q_token_block,
                                  {p.cu_seqlens_q != nullptr, p.q_tokens, p.heads}, p);
  p.k_token_scales = token_scales(read.optional("sage.k", params.k_token_scales), params.k_token_block,
                                  {p.cu_seqlens_k != nullptr, p.kv_tokens, p.kv_heads}, p);
  check_channel_scales(read.optional("sage.v", params.v_channel_scales), p);
  require(p.dtype != Dtype::int8 || p.q_token_scales.data || p.k_token_scales.data || p.v_channel_scales ||
              p.q_scale.data || params.k_scale.dtype != ATTNGEN_ABSENT || params.scale,
          "an int8 q needs sage, q_scale, k_scale or scale");
  require(!params.fast_fp8 || is_8_bit(p.dtype), "fast_fp8 needs ", kNarrowQueries);
  p.fast_fp8 = params.fast_fp8;
  p.skipping = skipping(params.skip_prefill_factor, params.skip_decode_factor,
                        read.optional("skip_counts", params.skip_counts));
}

}  // namespace attngen::attention
