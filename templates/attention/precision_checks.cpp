#include "attention/checks.h"

namespace attngen::attention {
namespace {

constexpr const char* kNarrowQueries = "an FP8 or INT8 q";

// Of `x`, which is q or k.
TokenScales checked_token_scales(const Tensor& scales, int block, const Tensor& x) {
  if (!scales) return {};
  const bool ragged = x.ndim() == 3;
  block = lesser(block, kUnbounded);
  scales.require_shape(x.leading_shape(!ragged).with({x.size(-2), ceil_div(x.size(-3), block)}),
                       ragged ? "[heads, blocks]" : "[batch, heads, blocks]");
  return {scales.data<float>(), ragged ? 0 : scales.stride(0), scales.stride(-2), Divisor::of(block)};
}

void check_channel_scales(const Tensor& scales, Problem& p) {
  require(scales.size(-1) == p.head_dim.v, "sage.v must have v's head size, ", p.head_dim.v, ", got ",
          scales.size(-1));
  p.v_channel_scales = scales.data<float>();
  p.v_channel_stride = scales.stride(-2);
  p.v_channel_batch_stride = scales.ndim() == 3 ? scales.stride(0) : 0;
}

}  // namespace

void check_precision(const Arguments& in, Problem& p) {
  bool has_scales = false;
  for (const Tensor* scales : {&in.q_scale, &in.q_token_scales, &in.k_token_scales, &in.v_channel_scales})
    has_scales |= bool(scales->only_with(is_8_bit(p.dtype), kNarrowQueries));
  require(p.dtype != Dtype::int8 || has_scales || in.k_scale || in.scale,
          "an int8 q needs sage, q_scale, k_scale or scale");
  require(!in.fast_fp8 || is_8_bit(p.dtype), "fast_fp8 needs ", kNarrowQueries);

  const bool by_kv_head = in.q_scale.ndim() > 0 && in.q_scale.size(-1) == p.kv_heads;
  p.q_scale = in.q_scale.by_head();
  p.heads_per_q_scale = Divisor::of(by_kv_head ? p.heads / p.kv_heads : 1);
  p.q_token_scales = checked_token_scales(in.q_token_scales, in.q_token_block, in.q);
  p.k_token_scales = checked_token_scales(in.k_token_scales, in.k_token_block, in.k);
  if (in.v_channel_scales) check_channel_scales(in.v_channel_scales, p);
  p.fast_fp8 = in.fast_fp8;
  p.skipping = {in.skip_prefill_factor, in.skip_decode_factor, in.skip_counts.data<unsigned long long>()};
}

}  // namespace attngen::attention
