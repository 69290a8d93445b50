// Makes a Problem of a backward call's arguments. What it shares with the forward call is checked as there.
#include "attention/checks.h"

#include "attention/backward/launch.h"
#include "generated/arguments/attention_backward.h"

namespace attngen::backward {
namespace {

constexpr int kMostChannels = 256;

attngen_attention_params forward_call(const attngen_attention_backward_params& from) {
  attngen_attention_params to{};
  to.size = sizeof to;
  to.q = from.q, to.k = from.k, to.v = from.v, to.out = from.out, to.lse = from.lse;
  to.cu_seqlens_q = from.cu_seqlens_q, to.cu_seqlens_k = from.cu_seqlens_k;
  to.q_lens = from.q_lens, to.kv_starts = from.kv_starts, to.kv_lens = from.kv_lens;
  to.scale = from.scale, to.softcap = from.softcap, to.causal = from.causal;
  to.has_window_left = from.has_window_left, to.window_left = from.window_left;
  to.has_window_right = from.has_window_right, to.window_right = from.window_right;
  to.chunk_size = from.chunk_size, to.key_ranges = from.key_ranges;
  to.mask_blocks = from.mask_blocks, to.mask_bits = from.mask_bits, to.mask_keys = from.mask_keys;
  to.mask_block_tokens = from.mask_block_tokens, to.mask_block_keys = from.mask_block_keys;
  to.dropout = from.dropout, to.dropout_seed = from.dropout_seed;
  to.batch_invariant = from.batch_invariant;
  to.sinks = from.sinks, to.alibi_slopes = from.alibi_slopes;
  to.bias = from.bias, to.distance_bias = from.distance_bias;
  return to;
}

FloatTable table_of(const Tensor& tensor) {
  if (tensor.ndim() < 2) return {tensor.data<float>(), 0, bool(tensor)};
  return {tensor.data<float>(), tensor.stride(0), tensor.size(0)};
}

void check_bias_gradient(const Tensor& gradient, const Tensor& bias, Problem& p) {
  gradient.require_shape(bias.shape(), "as bias is");
  p.grad_bias = {gradient.data(), gradient.byte_stride(0), gradient.byte_stride(2), gradient.byte_stride(1)};
  p.bias_sequences = bias.size(0), p.bias_heads = bias.size(1);
  p.bias_tokens = bias.size(2), p.bias_keys = bias.size(3);
}

Problem check(const declared::AttentionBackward& in) {
  for (const Tensor* tensor : {&in.q, &in.v}) {
    require(tensor->size(-1) <= kMostChannels, tensor->name(), " must have a head size of up to ",
            kMostChannels, " to have a gradient, got ", tensor->size(-1));
  }
  const attngen_attention_params forward = forward_call(in.params);
  const declared::Attention arguments(forward, in.read);
  Problem p{};
  p.forward = attention::check(arguments);
  const bool ragged_q = p.forward.cu_seqlens_q, ragged_k = p.forward.cu_seqlens_k;
  require(int64_t{p.forward.kv_outer} * p.forward.kv_tokens <= INT32_MAX / p.forward.kv_heads,
          "k must have fewer than 2^31 rows (tokens times heads)", kLimit);
  p.grad_out = in.grad_out.rows(ragged_q);
  p.grad_lse = in.grad_lse.rows(ragged_q);
  p.grad_q = in.grad_q.rows(ragged_q);
  p.grad_k = in.grad_k.rows(ragged_k);
  p.grad_v = in.grad_v.rows(ragged_k);
  in.grad_sinks.require_shape(in.sinks.shape(), "as sinks is");
  if (p.forward.token_sinks.data) {
    p.grad_token_sinks = in.grad_sinks.rows(ragged_q);
  } else {
    p.grad_sinks = in.grad_sinks.data<float>();
  }
  if (in.grad_alibi_slopes) in.grad_alibi_slopes.require_shape(in.alibi_slopes.shape(), "as alibi_slopes is");
  p.grad_slopes = table_of(in.grad_alibi_slopes);
  p.grad_distance_bias = table_of(in.grad_distance_bias);
  if (in.grad_bias) check_bias_gradient(in.grad_bias, in.bias, p);
  return p;
}

}  // namespace
}  // namespace attngen::backward

ATTNGEN_ENTRIES(attention_backward, backward::check, backward::plan, backward::run)
