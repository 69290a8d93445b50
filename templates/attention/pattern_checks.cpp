#include "attention/pattern_checks.h"

#include <climits>

namespace attngen::attention {
namespace {

constexpr int64_t kAny = Shape::kAny;
constexpr int kStepKeys = 16;

// A size that no sequence reaches acts like any larger one.
Divisor divisor_of(int size) { return Divisor::of(lesser(size, kUnbounded)); }

// What an axis that may be broadcast has to be.
int64_t one_or(int size, const Tensor& tensor, int axis) {
  return axis < tensor.ndim() && tensor.size(axis) == 1 ? 1 : size;
}

void exclude(const Tensor& tensor, bool other_is_given, const char* other) {
  require(!other_is_given, tensor.name(), " and ", other, " exclude each other, got both");
}

class Checker {
 public:
  Checker(const attngen_attention_params& params, const TensorReader& read, const Tensor& q, Problem& problem)
      : params_(params), read_(read), q_(q), p_(problem) {}

  void check() {
    chunks();
    key_ranges();
    custom_mask();
    bias();
    distance_bias();
    key_blocks();
  }

 private:
  void chunks() {
    require(params_.chunk_size >= 0, "chunk_size must be at least 0, got ", params_.chunk_size);
    if (params_.chunk_size) p_.chunk = divisor_of(params_.chunk_size);
  }

  void key_ranges() {
    const Tensor ranges = read_.optional("key_ranges", params_.key_ranges);
    if (!ranges) return;
    exclude(ranges, p_.tree_mask.data, "tree_mask");
    exclude_ring(ranges);
    ranges.indices(token_shape().with({2}), "[..., 2]");
    p_.key_ranges = {ranges.data(), p_.cu_seqlens_q ? 0 : ranges.byte_stride(0), ranges.byte_stride(-2), 0};
  }

  void custom_mask() {
    const Tensor blocks = read_.optional("mask.blocks", params_.mask_blocks);
    const Tensor bits = read_.optional("mask.bits", params_.mask_bits).only_with(bool(blocks), "mask.blocks");
    const int tokens = params_.mask_block_tokens, keys = params_.mask_block_keys;
    require(blocks || (!tokens && !keys && !params_.mask_keys), "mask.block_size needs mask.blocks");
    if (!blocks) return;
    require(tokens > 0 && keys > 0, "mask.block_size must be at least (1, 1), got (", tokens, ", ", keys,
            ")");
    p_.mask.blocks =
        matrices(blocks.require_dtype({ATTNGEN_UINT8}), "[batch | 1, heads | 1, query blocks, key blocks]");
    p_.mask.block_tokens = divisor_of(tokens);
    p_.mask.block_keys = divisor_of(keys);
    p_.query_limit.lower_to(int64_t{blocks.size(2)} * tokens, Demand::mask_queries);
    p_.key_limit.lower_to(int64_t{blocks.size(3)} * keys, Demand::mask_keys);
    require(params_.mask_keys >= 0, "mask.keys must be at least 0, got ", params_.mask_keys);
    if (params_.mask_keys) p_.key_limit.lower_to(params_.mask_keys, Demand::mask_keys);
    if (!bits) return;
    p_.mask.bits = by_token(bits.require_dtype({ATTNGEN_INT32}), "[batch | 1, heads | 1, tokens | 1, words]");
    p_.query_limit.lower_to(p_.mask.bits.rows, Demand::mask_queries);
    p_.key_limit.lower_to(int64_t{32} * p_.mask.bits.columns, Demand::mask_keys);
  }

  void bias() {
    const Tensor bias = read_.optional("bias", params_.bias);
    if (!bias) return;
    is_8_bit(p_.dtype) ? bias.require_dtype({ATTNGEN_FP32}) : bias.require_dtype({q_.dtype(), ATTNGEN_FP32});
    p_.bias = by_token(bias, "[batch | 1, heads | 1, tokens | 1, keys]");
    p_.bias_is_fp32 = bias.dtype() == ATTNGEN_FP32;
    p_.query_limit.lower_to(p_.bias.rows, Demand::bias_queries);
    if (p_.bias.columns != 1) p_.key_limit.lower_to(p_.bias.columns, Demand::bias_keys);
  }

  void distance_bias() {
    const Tensor table = read_.optional("distance_bias", params_.distance_bias);
    if (!table) return;
    exclude(table, p_.tree_mask.data, "tree_mask");
    table.require_dtype({ATTNGEN_FP32})
        .require_shape({p_.heads, kAny}, "[heads, 2 * reach + 1]")
        .require_rows(4);
    require(table.size(1) % 2 == 1, "distance_bias must have an odd number of columns, got ", table.size(1));
    p_.distance_bias = {table.data<float>(), table.stride(0), table.size(1) / 2};
  }

  void key_blocks() {
    const Tensor by_sequence = read_.optional("key_blocks", params_.key_blocks);
    const Tensor by_query = read_.optional("query_key_blocks", params_.query_key_blocks);
    const Tensor& lists = by_sequence ? by_sequence : by_query;
    const int size = params_.key_block_size;
    require(lists || !size, "key_block_size needs key_blocks or query_key_blocks");
    if (!lists) return;
    lists.only_with(p_.page_table.data, "a page_table");
    exclude(lists, by_sequence && by_query, "query_key_blocks");
    exclude(lists, p_.key_ranges.data, "key_ranges");
    exclude_ring(lists);
    require(size > 0 && size % kStepKeys == 0, "key_block_size must be a positive multiple of ", kStepKeys,
            ", got ", size);

    const Shape leading = by_query ? token_shape() : Shape{p_.batch};
    lists.indices(leading.with({one_or(p_.kv_heads, lists, leading.ndim), kAny}),
                  by_query ? "[..., kv_heads | 1, blocks]" : "[batch, kv_heads | 1, blocks]");
    const int length = lists.size(-1);
    require(int64_t{greater(length, 1)} * size < kUnbounded, lists.name(),
            " must list fewer than 2^29 keys, got ", length, " blocks of ", size, kLimit);
    const Rows rows = by_query ? lists.rows(p_.cu_seqlens_q)
                               : Rows{lists.data(), lists.byte_stride(0), 0, lists.byte_stride(1)};
    p_.key_blocks = {rows, length, Divisor::of(size / kStepKeys), bool(by_query)};
  }

  void exclude_ring(const Tensor& tensor) const {
    exclude(tensor, params_.ring_size, "ring_size");
    exclude(tensor, params_.kept_tokens, "kept_tokens");
  }

  Matrices matrices(const Tensor& tensor, const char* axes) const {
    tensor.require_shape({one_or(p_.batch, tensor, 0), one_or(p_.heads, tensor, 1), kAny, kAny}, axes);
    tensor.require_rows(tensor.element_bytes());
    return {tensor.data(),         tensor.byte_stride(0), tensor.byte_stride(1),
            tensor.byte_stride(2), tensor.size(2),        tensor.size(3)};
  }

  // With a row for each query token, or one for all.
  Matrices by_token(const Tensor& tensor, const char* axes) const {
    Matrices view = matrices(tensor, axes);
    if (view.rows == 1) view.rows = INT_MAX;
    return view;
  }

  Shape token_shape() const { return q_.leading_shape(q_.ndim() - 2); }

  const attngen_attention_params& params_;
  const TensorReader& read_;
  const Tensor& q_;
  Problem& p_;
};

}  // namespace

void check_patterns(const attngen_attention_params& params, const TensorReader& read, const Tensor& q,
                    Problem& problem) {
  Checker(params, read, q, problem).check();
}

}  // namespace attngen::attention
