#include "attention/checks.h"

#include <climits>
#include <cmath>

#include "attention/pattern_checks.h"
#include "attention/precision_checks.h"
#include "attention/variant/checks.h"
#include "attention/write_checks.h"
#include "host/bad_values.h"

namespace attngen::attention {
namespace {

constexpr int64_t kAny = Shape::kAny;
// Within these, scores survive their changes of unit in float32. Beyond its range a softcap has no effect
// that float32 could show: it leaves scores as they are, or makes them 0.
constexpr float kLeastScale = 1e-30f, kMostScale = 1e30f, kLeastSoftcap = 0x1p-60f, kMostSoftcap = 0x1p60f;
constexpr int kMaxHeadDim = 512, kMaxNarrowHeadDim = 256;

Dtype query_dtype(const Tensor& q) {
  q.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP8_E4M3, ATTNGEN_INT8});
  if (q.dtype() == ATTNGEN_FP8_E4M3) return Dtype::fp8;
  return q.dtype() == ATTNGEN_INT8 ? Dtype::int8 : activation_dtype(q);
}

// A row of a head is whole 16-byte chunks.
int head_dim_of(const Tensor& tensor, Dtype queries) {
  const int most = is_8_bit(queries) ? kMaxNarrowHeadDim : kMaxHeadDim;
  const int multiple = tensor.dtype() == ATTNGEN_FP4_E2M1_X2 ? 32 : 16 / tensor.element_bytes();
  const int64_t dim = channels(tensor);
  require(0 < dim && dim <= most && dim % multiple == 0, tensor.name(),
          " must have a head size that is a multiple of ", multiple, ", up to ", most, ", got ", dim);
  return int(dim);
}

int length_of(const char* name, int64_t tokens) {
  require(tokens < kUnbounded, name, " must span fewer than 2^29 tokens, got ", tokens, kLimit);
  return int(tokens);
}

int window_side(const char* side, bool given, int keys) {
  if (!given) return kUnbounded;
  require(keys >= 0, "window must have a ", side, " side of at least 0, or none, got ", keys);
  return lesser(keys, kUnbounded);
}

// Each step checks some arguments and fills their fields, and may read the fields of earlier steps.
class Checker {
 public:
  Checker(const attngen_attention_params& params, const TensorReader& read)
      : params_(params),
        read_(read),
        paged_(params.page_table.dtype != ATTNGEN_ABSENT),
        ragged_q_(params.cu_seqlens_q.dtype != ATTNGEN_ABSENT),
        ragged_k_(params.cu_seqlens_k.dtype != ATTNGEN_ABSENT),
        q_(read.required("q", params.q)),
        k_(read.required(paged_ ? "k_cache" : "k", params.k)),
        v_(read.required(paged_ ? "v_cache" : "v", params.v)) {}

  Problem check() {
    queries();
    keys_and_values();
    lengths();
    layout();
    output();
    softmax_outputs();
    scores();
    cache_scales();
    tree();
    beams();
    ring();
    check_precision(params_, read_, p_);
    check_patterns(params_, read_, q_, p_);
    if (params_.variant) p_.variant = check_variant(params_.variant, p_, read_);
    known_lengths();
    check_writes(params_, read_, q_, k_, v_, p_);
    return p_;
  }

 private:
  void queries() {
    p_.dtype = query_dtype(q_);
    if (ragged_q_) {
      const Tensor offsets = read_.required("cu_seqlens_q", params_.cu_seqlens_q);
      p_.cu_seqlens_q = offsets.indices({kAny}, "[batch + 1]");
      require(!offsets.empty(), "cu_seqlens_q must hold batch + 1 offsets, got none");
      q_.require_ndim(3, "[tokens, heads, dim] with cu_seqlens_q");
      p_.batch = offsets.size(0) - 1;
    } else {
      q_.require_ndim(4, "[batch, tokens, heads, dim], or come with cu_seqlens_q");
      p_.batch = q_.size(0);
    }
    p_.q_tokens = length_of("q", q_.size(-3));
    p_.heads = q_.size(-2);
    require(p_.heads > 0, "q must have at least one head, got 0");
    const int64_t tokens = int64_t{ragged_q_ ? 1 : p_.batch} * p_.q_tokens;
    require(greater<int64_t>(tokens, p_.batch) <= INT_MAX / p_.heads,
            "q must have fewer than 2^31 rows (tokens or sequences, times heads), got ",
            greater<int64_t>(tokens, p_.batch), " times ", p_.heads, kLimit);
    p_.head_dim.qk = head_dim_of(q_, p_.dtype);
    p_.q = q_.require_rows().rows(ragged_q_);

    const int bound = params_.max_seqlen_q;
    require(bound >= 0, "max_seqlen_q must be at least 0, got ", bound);
    require(ragged_q_ || bound == 0 || bound >= p_.q_tokens, "max_seqlen_q must be at least q's ",
            p_.q_tokens, " tokens a sequence, got ", bound);
    p_.max_seqlen_q = bound ? lesser(bound, p_.q_tokens) : p_.q_tokens;
  }

  void keys_and_values() {
    if (paged_) {
      require(!ragged_k_, "cu_seqlens_k must be absent with a page_table: give kv_lens");
      require(p_.dtype != Dtype::int8, "q must not be int8 with a page_table: use float8_e4m3fn");
      if (p_.dtype == Dtype::fp8)
        k_.require_dtype_of(q_);
      else
        p_.kv_dtype = cache_dtype(k_, q_);
      k_.require_ndim(4, "[pages, page_size, kv_heads, dim]");
    } else if (ragged_k_) {
      k_.require_dtype_of(q_).require_ndim(3, "[tokens, kv_heads, dim] with cu_seqlens_k");
    } else {
      k_.require_dtype_of(q_).require_ndim(4, "[batch, tokens, kv_heads, dim], or come with cu_seqlens_k");
      k_.require_shape({p_.batch, kAny, kAny, kAny}, "[batch, tokens, kv_heads, dim]");
    }
    p_.dtype == Dtype::int8 ? v_.require_dtype({ATTNGEN_FP8_E4M3}) : v_.require_dtype_of(k_);
    v_.require_shape(k_.leading_shape(k_.ndim() - 1).with({kAny}), "[..., kv_heads, dim_v]");
    p_.kv_outer = ragged_k_ ? 1 : k_.size(0);
    p_.kv_tokens = p_.kv_capacity = p_.kv_room = length_of(k_.name(), k_.size(-3));
    p_.page_limit = paged_ ? greater(p_.kv_outer, 1) : INT_MAX;
    p_.kv_heads = k_.size(-2);
    require(p_.kv_heads > 0 && p_.heads % p_.kv_heads == 0, k_.name(),
            " must have a number of heads that divides q's ", p_.heads, ", got ", p_.kv_heads);
    require(channels(k_) == p_.head_dim.qk, k_.name(), " must have q's head size, ", p_.head_dim.qk, ", got ",
            channels(k_));
    p_.head_dim = {head_dim_of(k_, p_.dtype), head_dim_of(v_, p_.dtype)};
    p_.k = k_.require_rows().rows(ragged_k_);
    p_.v = v_.require_rows().rows(ragged_k_);
  }

  void lengths() {
    const auto per_sequence = [&](const char* name, const attngen_tensor& view) {
      return read_.optional(name, view).indices({p_.batch}, "[batch]");
    };
    p_.q_lens = per_sequence("q_lens", params_.q_lens);
    p_.kv_starts = per_sequence("kv_starts", params_.kv_starts);
    p_.kv_lens = per_sequence("kv_lens", params_.kv_lens);
    p_.cu_seqlens_k =
        read_.optional("cu_seqlens_k", params_.cu_seqlens_k).indices({int64_t{p_.batch} + 1}, "[batch + 1]");

    const Tensor table = read_.optional("page_table", params_.page_table);
    if (!table) return;
    p_.page_table = table.index_table({p_.batch, kAny}, "[batch, pages]");
    require(p_.kv_lens, "page_table needs kv_lens, got none");
    require(p_.kv_tokens > 0, "k_cache must have a page size of at least 1, got 0");
    p_.page_size = Divisor::of(p_.kv_tokens);
    p_.kv_capacity = length_of("a row of page_table", int64_t{table.size(1)} * p_.kv_tokens);
    p_.kv_room = p_.kv_outer ? p_.kv_capacity : 0;
  }

  void layout() {
    const int given = params_.layout;
    require(ATTNGEN_LAYOUT_AUTO <= given && given <= ATTNGEN_LAYOUT_CONTIGUOUS_Q_KV,
            "layout must be an attngen_layout, got ", given);
    require(!paged_ || given == ATTNGEN_LAYOUT_AUTO,
            "layout must be ATTNGEN_LAYOUT_AUTO with a page_table, got ", given);
    require(p_.dtype != Dtype::int8 || given == ATTNGEN_LAYOUT_AUTO,
            "layout must be ATTNGEN_LAYOUT_AUTO with an int8 q, got ", given);
    constexpr Layout kUnpaged[] = {Layout::separate_q_k_v, Layout::packed_qkv, Layout::contiguous_q_kv};
    p_.layout = paged_ ? Layout::q_paged_kv : kUnpaged[given];
  }

  void output() {
    const Tensor out = read_.required("out", params_.out);
    if (is_8_bit(p_.dtype)) {
      out.require_dtype({ATTNGEN_BF16, ATTNGEN_FP16, ATTNGEN_FP8_E4M3, ATTNGEN_FP4_E2M1_X2});
      p_.wide_dtype = out.dtype() == ATTNGEN_FP16 ? Dtype::fp16 : Dtype::bf16;
    } else {
      paged_ ? out.require_dtype({q_.dtype(), ATTNGEN_FP8_E4M3, ATTNGEN_FP4_E2M1_X2})
             : out.require_dtype_of(q_);
      p_.wide_dtype = p_.dtype;
    }
    const bool fp8 = out.dtype() == ATTNGEN_FP8_E4M3, fp4 = out.dtype() == ATTNGEN_FP4_E2M1_X2;
    p_.output_format = fp4 ? OutputFormat::nvfp4 : fp8 ? OutputFormat::fp8 : OutputFormat::same;
    const int dim = p_.head_dim.v;
    require(!fp4 || dim % 32 == 0, "an FP4 out needs a head size that is a multiple of 32, got ", dim);
    out.require_shape(per_row({fp4 ? dim / 2 : dim}),
                      fp4 ? "[..., heads, dim_v / 2]" : "[..., heads, dim_v]");
    p_.out = out.require_rows(fp8 ? 8 : 16).require_writable().rows(ragged_q_);

    const Tensor scale = read_.optional("out_scale", params_.out_scale);
    p_.out_scale = scale.only_with(fp8 || fp4, "an FP8 or FP4 output").one_float();
    const Tensor block_scales = read_.optional("out_block_scales", params_.out_block_scales);
    require_block_scales(block_scales, out);
    p_.out_block_scales = block_scales.require_writable().rows(ragged_q_);
  }

  void softmax_outputs() {
    const Tensor lse = read_.optional("lse", params_.lse), stats = read_.optional("stats", params_.stats);
    require(!lse || !stats, "lse and stats exclude each other, got both");
    lse.require_dtype({ATTNGEN_FP32}).require_shape(per_row({}), "[..., heads]");
    stats.require_dtype({ATTNGEN_FP32}).require_shape(per_row({2}), "[..., heads, 2]").require_rows(8);
    p_.lse = lse.require_writable().rows(ragged_q_);
    p_.stats = stats.require_writable().rows(ragged_q_);
    if (!ragged_q_) return;
    // Each launch counts the words of its own slice.
    p_.unused_rows = {
        true, params_.clears_unused_softmax && (lse || stats), {params_.clears_unused_out != 0, 0, 0}};
  }

  void scores() {
    const float scale = params_.scale, softcap = params_.softcap;
    require(std::isfinite(scale) && scale >= 0, "scale must be positive and finite, got ", scale);
    require(std::isfinite(softcap) && softcap >= 0, "softcap must be positive and finite, got ", softcap);
    require(!scale || (kLeastScale <= scale && scale <= kMostScale), "scale must be from 1e-30 to 1e30, got ",
            scale);
    p_.scale = scale ? scale : float(1 / std::sqrt(double(p_.head_dim.qk)));
    p_.softcap = softcap ? clamp(softcap, kLeastSoftcap, kMostSoftcap) : 0;
    p_.window_left = window_side("left", params_.has_window_left, params_.window_left);
    p_.window_right = window_side("right", params_.has_window_right, params_.window_right);
    if (params_.causal) p_.window_right = 0;
    p_.alibi_slopes = read_.optional("alibi_slopes", params_.alibi_slopes).per_head(p_.batch, p_.heads);
    p_.sinks = read_.optional("sinks", params_.sinks)
                   .require_shape({p_.heads}, "[heads]")
                   .per_head(p_.batch, p_.heads);
    p_.batch_invariant = params_.batch_invariant;
  }

  void cache_scales() {
    const auto scales = [&](const char* name, const attngen_tensor& view) {
      return read_.optional(name, view)
          .only_with(paged_ || is_8_bit(p_.dtype), "a page_table, or an FP8 or INT8 q")
          .scales(p_.batch, p_.kv_heads);
    };
    p_.k_scale = scales("k_scale", params_.k_scale);
    p_.v_scale = scales("v_scale", params_.v_scale);
    const auto block_scales = [&](const char* name, const attngen_tensor& view, const Tensor& cache) {
      const Tensor scales = paged_only(name, view);
      require_block_scales(scales, cache);
      return scales.rows();
    };
    p_.k_block_scales = block_scales("k_block_scales", params_.k_block_scales, k_);
    p_.v_block_scales = block_scales("v_block_scales", params_.v_block_scales, v_);
  }

  void tree() {
    const Tensor mask = paged_only("tree_mask", params_.tree_mask);
    if (!mask) return;
    mask.only_with(params_.causal, "causal attention");
    mask.indices(q_.leading_shape(q_.ndim() - 2).with({kAny}), "[..., words]");
    p_.tree_words = mask.size(-1);
    require(0 < p_.tree_words && p_.tree_words < kUnbounded / 32,
            "tree_mask must have from 1 to 2^24 - 1 words a row, got ", p_.tree_words);
    p_.tree_mask = {mask.data(), ragged_q_ ? 0 : mask.byte_stride(0), mask.byte_stride(-2), 0};
  }

  void beams() {
    const Tensor table = paged_only("cache_indirection", params_.cache_indirection);
    if (!table) return;
    const int32_t* data = table.indices({kAny, kAny, kAny}, "[requests, beams, slots]");
    const int requests = table.size(0), beams = table.size(1);
    require(int64_t{requests} * beams == p_.batch,
            "cache_indirection must have requests * beams = the batch, ", p_.batch, ", got ", requests, " * ",
            beams);
    const int64_t row_stride = table.stride(beams == 1 ? 0 : 1);
    require(requests == 1 || table.stride(0) == beams * row_stride,
            "cache_indirection must have a first stride of beams times its second, ", beams * row_stride,
            ", got ", table.stride(0), kLimit);
    p_.cache_indirection = {data, row_stride};
    p_.beams = greater(beams, 1);
    p_.beam_slots = table.size(2);
  }

  void ring() {
    const int kept = params_.kept_tokens, size = params_.ring_size;
    for (const auto& [name, value] : {std::pair{"kept_tokens", kept}, std::pair{"ring_size", size}}) {
      require(value >= 0, name, " must be at least 0, got ", value);
      require(!value || paged_, name, " needs a page_table");
      require(!value || params_.has_window_left, name, " needs a window with a left side");
    }
    p_.ring.kept = lesser(kept, kUnbounded);
    if (!size) return;
    require(!p_.kv_starts, "ring_size and kv_starts exclude each other, got both");
    const int64_t needed = int64_t{kept} + p_.window_left + greater(p_.max_seqlen_q, 1);
    require(size >= needed, "ring_size must hold the kept tokens, the window and the queries: ", needed,
            " slots, got ", size);
    require(size <= p_.kv_capacity, "ring_size must fit the ", p_.kv_capacity,
            " slots of a row of page_table, got ", size);
    p_.ring.cycle = Divisor::of(size - kept);
    p_.kv_room = p_.kv_room ? kUnbounded - 1 : 0;
    p_.query_limit.lower_to(size - kept - p_.window_left, Demand::ring_queries);
  }

  // Other lengths meet their limits on the device.
  void known_lengths() const {
    const auto require_within = [](const Limit& limit, int length) {
      require(length <= limit.most, bad_values::text_of(limit.demand), ", ", length, ", but covers ",
              limit.most);
    };
    if (p_.batch == 0 || p_.q_tokens == 0 || p_.kv_room == 0) return;
    if (!ragged_q_ && !p_.q_lens) require_within(p_.query_limit, p_.q_tokens);
    if (!ragged_k_ && !p_.kv_lens && !p_.kv_starts) require_within(p_.key_limit, p_.kv_tokens);
  }

  Tensor paged_only(const char* name, const attngen_tensor& view) const {
    return read_.optional(name, view).only_with(paged_, "a page_table");
  }

  // q's shape, with `last` in the place of its channels.
  Shape per_row(std::initializer_list<int64_t> last) const {
    return q_.leading_shape(q_.ndim() - 1).with(last);
  }

  const attngen_attention_params& params_;
  const TensorReader& read_;
  const bool paged_, ragged_q_, ragged_k_;
  const Tensor q_, k_, v_;
  Problem p_{};
};

}  // namespace

Problem check(const attngen_attention_params& params, const TensorReader& read) {
  return Checker(params, read).check();
}

}  // namespace attngen::attention
