#include <climits>

#include "attention/checks.h"
#include "attention/dispatch_key.h"

namespace attngen::attention {
namespace {

constexpr int kStepKeys = 16, kLeastBlockKeys = 4;

// A size that no sequence reaches acts like any larger one.
Divisor divisor_of(int size) { return Divisor::of(lesser(size, kUnbounded)); }

Matrices matrices(const Tensor& tensor) {
  return {tensor.data(),         tensor.byte_stride(0), tensor.byte_stride(1),
          tensor.byte_stride(2), tensor.size(2),        tensor.size(3)};
}

// With a row for each query token, or one for all.
Matrices by_token(const Tensor& tensor) {
  Matrices view = matrices(tensor);
  if (view.rows == 1) view.rows = INT_MAX;
  return view;
}

void read_custom_mask(const Arguments& in, Problem& p) {
  p.mask.blocks = matrices(in.mask_blocks);
  p.mask.block_tokens = divisor_of(in.mask_block_tokens);
  p.mask.block_keys = divisor_of(in.mask_block_keys);
  p.query_limit.lower_to(in.mask_blocks.size64(2) * in.mask_block_tokens, Demand::mask_queries);
  p.key_limit.lower_to(in.mask_blocks.size64(3) * in.mask_block_keys, Demand::mask_keys);
  if (in.mask_keys) p.key_limit.lower_to(in.mask_keys, Demand::mask_keys);
  if (!in.mask_bits) return;
  p.mask.bits = by_token(in.mask_bits);
  p.query_limit.lower_to(p.mask.bits.rows, Demand::mask_queries);
  p.key_limit.lower_to(int64_t{32} * p.mask.bits.columns, Demand::mask_keys);
}

void check_bias_dtype(const Tensor& bias, const Tensor& q, Problem& p) {
  is_8_bit(p.dtype) ? bias.require_dtype({ATTNGEN_FP32}) : bias.require_dtype({q.dtype(), ATTNGEN_FP32});
  p.bias_is_fp32 = bias.dtype() == ATTNGEN_FP32;
}

void check_query_bias(const Tensor& bias, const Tensor& q, Problem& p) {
  check_bias_dtype(bias, q, p);
  p.query_bias = bias.rows(p.cu_seqlens_q);
  p.query_bias_extent = lesser(bias.size(-1), kUnbounded);
}

// Kernels count them in 32 bits.
bool lies_in_chunks(const Tensor& bias) {
  const Matrices view = matrices(bias);
  const int64_t strides = view.sequence_stride | view.head_stride | view.row_stride;
  const int64_t end =
      view.offset(bias.size(0) - 1, bias.size(1) - 1, view.rows - 1) + int64_t{4} * view.columns;
  return (reinterpret_cast<uintptr_t>(view.data) | strides) % 16 == 0 && strides >= 0 &&
         end / 16 <= UINT32_MAX;
}

void check_bias(const Tensor& bias, const Tensor& q, Problem& p) {
  check_bias_dtype(bias, q, p);
  p.bias = by_token(bias);
  p.bias_is_aligned = p.bias.columns != 1 && p.bias_is_fp32 == is_8_bit(p.dtype) && lies_in_chunks(bias);
  p.query_limit.lower_to(p.bias.rows, Demand::bias_queries);
  if (p.bias.columns != 1) p.key_limit.lower_to(p.bias.columns, Demand::bias_keys);
}

DistanceBias checked_distances(const Tensor& table) {
  require(table.size(1) % 2 == 1, table.name(), " must have an odd number of columns, got ", table.size(1));
  return {table.data<float>(), table.stride(0), table.size(1) / 2};
}

KeyBlocks checked_key_blocks(const Arguments& in, const Problem& p) {
  const bool by_query = bool(in.query_key_blocks);
  const Tensor& lists = by_query ? in.query_key_blocks : in.key_blocks;
  const int size = in.key_block_size, length = in.size.blocks;
  require(size > 0 && size % kLeastBlockKeys == 0, "key_block_size must be a positive multiple of ",
          kLeastBlockKeys, ", got ", size);
  require(int64_t{greater(length, 1)} * size < kUnbounded, lists.name(),
          " must list fewer than 2^29 keys, got ", length, " blocks of ", size, kLimit);
  const Rows rows = by_query ? lists.rows(bool(in.cu_seqlens_q))
                             : Rows{lists.data(), lists.byte_stride(0), 0, lists.byte_stride(1)};
  const uint8_t step_blocks = kStepKeys % size == 0 && !has_rules_by_key(p) ? kStepKeys / size : 1;
  return {rows, length, Divisor::of(ceil_div(size, kStepKeys)), by_query, step_blocks, Divisor::of(size)};
}

}  // namespace

void check_patterns(const Arguments& in, Problem& p) {
  if (in.chunk_size) p.chunk = divisor_of(in.chunk_size);
  if (in.key_ranges) p.key_ranges = token_rows(in.key_ranges, p);
  if (in.mask_blocks) read_custom_mask(in, p);
  if (in.bias) check_bias(in.bias, in.q, p);
  if (in.query_distance_bias) check_query_bias(in.query_distance_bias, in.q, p);
  if (in.distance_bias) p.distance_bias = checked_distances(in.distance_bias);
  if (in.key_blocks || in.query_key_blocks) p.key_blocks = checked_key_blocks(in, p);
}

}  // namespace attngen::attention
