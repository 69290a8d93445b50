#include "attention/checks.h"

#include <climits>

#include "attention/run.h"
#include "attention/variant/checks.h"

namespace attngen::attention {
namespace {

// Beyond this range a softcap has no effect that float32 could show: it leaves scores alone, or makes them 0.
constexpr float kLeastSoftcap = 0x1p-60f, kMostSoftcap = 0x1p60f;
constexpr int kMaxHeadDim = 512, kMaxNarrowHeadDim = 256;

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

// Each step fills some fields, and may read those of earlier steps.

void check_queries(const Arguments& in, Problem& p) {
  const attngen_dtype dtype = in.q.dtype();
  p.dtype = dtype == ATTNGEN_FP8_E4M3 ? Dtype::fp8
            : dtype == ATTNGEN_INT8   ? Dtype::int8
                                      : activation_dtype(in.q);
  p.cu_seqlens_q = in.cu_seqlens_q.data<int32_t>();
  p.q_lens = in.q_lens.data<int32_t>();
  p.batch = in.size.batch;
  p.q_tokens = length_of("q", in.size.tokens);
  p.heads = in.size.heads;
  require(p.heads > 0, "q must have at least one head, got 0");
  const int64_t tokens = greater<int64_t>(int64_t{in.cu_seqlens_q ? 1 : p.batch} * p.q_tokens, p.batch);
  require(tokens <= INT_MAX / p.heads,
          "q must have fewer than 2^31 rows (tokens or sequences, times heads), got ", tokens, " times ",
          p.heads, kLimit);
  p.head_dim.qk = head_dim_of(in.q, p.dtype);
  p.q = in.q.rows(p.cu_seqlens_q);

  const int bound = in.max_seqlen_q;
  require(in.cu_seqlens_q || bound == 0 || bound >= p.q_tokens, "max_seqlen_q must be at least q's ",
          p.q_tokens, " tokens a sequence, got ", bound);
  p.max_seqlen_q = bound ? lesser(bound, p.q_tokens) : p.q_tokens;
}

void check_keys_and_values(const Arguments& in, Problem& p) {
  const Tensor &k = in.k, &v = in.v;
  require(!in.page_table || p.dtype != Dtype::int8,
          "q must not be int8 with a page_table: use float8_e4m3fn");
  if (in.page_table && p.dtype != Dtype::fp8)
    p.kv_dtype = cache_dtype(k, in.q);
  else
    k.require_dtype_of(in.q);
  p.dtype == Dtype::int8 ? v.require_dtype({ATTNGEN_FP8_E4M3}) : v.require_dtype_of(k);
  p.cache_widening = k.dtype() == ATTNGEN_FP8_E5M2 ? E5m2::widening(p.dtype) : E4m3::widening(p.dtype);
  p.cu_seqlens_k = in.cu_seqlens_k.data<int32_t>();
  p.kv_starts = in.kv_starts.data<int32_t>();
  p.kv_lens = in.kv_lens.data<int32_t>();
  p.kv_outer = in.cu_seqlens_k ? 1 : k.size(0);
  p.kv_tokens = p.kv_capacity = p.kv_room = length_of(k.name(), k.size(-3));
  p.kv_heads = in.size.kv_heads;
  require(p.kv_heads > 0 && p.heads % p.kv_heads == 0, k.name(),
          " must have a number of heads that divides q's ", p.heads, ", got ", p.kv_heads);
  require(channels(k) == p.head_dim.qk, k.name(), " must have q's head size, ", p.head_dim.qk, ", got ",
          channels(k));
  p.head_dim = {head_dim_of(k, p.dtype), head_dim_of(v, p.dtype)};
  p.k = k.rows(p.cu_seqlens_k);
  p.v = v.rows(p.cu_seqlens_k);

  for (const Tensor* scale : {&in.k_scale, &in.v_scale})
    scale->only_with(in.page_table || is_8_bit(p.dtype), "a page_table, or an FP8 or INT8 q");
  p.k_scale = in.k_scale.by_head();
  p.v_scale = in.v_scale.by_head();
  require_block_scales(in.k_block_scales, k);
  require_block_scales(in.v_block_scales, v);
  p.k_block_scales = in.k_block_scales.rows();
  p.v_block_scales = in.v_block_scales.rows();
}

void check_layout(const Arguments& in, Problem& p) {
  require(p.dtype != Dtype::int8 || in.layout == ATTNGEN_LAYOUT_AUTO,
          "layout must be ATTNGEN_LAYOUT_AUTO with an int8 q, got ", in.layout);
  constexpr Layout kUnpaged[] = {Layout::separate_q_k_v, Layout::packed_qkv, Layout::contiguous_q_kv};
  p.layout = in.page_table ? Layout::q_paged_kv : kUnpaged[in.layout];
  p.page_limit = in.page_table ? greater(p.kv_outer, 1) : INT_MAX;
  if (!in.page_table) return;
  require(p.kv_tokens > 0, "k_cache must have a page size of at least 1, got 0");
  p.page_table = in.page_table.table();
  p.shared_prefixes = in.shared_prefixes.table();
  p.page_size = Divisor::of(p.kv_tokens);
  p.kv_capacity = length_of("a row of page_table", in.page_table.size64(1) * p.kv_tokens);
  p.kv_room = p.kv_outer ? p.kv_capacity : 0;
}

void check_results(const Arguments& in, Problem& p) {
  const Tensor& out = in.out;
  if (is_8_bit(p.dtype)) {
    p.wide_dtype = out.dtype() == ATTNGEN_FP16 ? Dtype::fp16 : Dtype::bf16;
  } else {
    in.page_table ? out.require_dtype({in.q.dtype(), ATTNGEN_FP8_E4M3, ATTNGEN_FP4_E2M1_X2})
                  : out.require_dtype_of(in.q);
    p.wide_dtype = p.dtype;
  }
  const bool fp8 = out.dtype() == ATTNGEN_FP8_E4M3, fp4 = out.dtype() == ATTNGEN_FP4_E2M1_X2;
  p.output_format = fp4 ? OutputFormat::nvfp4 : fp8 ? OutputFormat::fp8 : OutputFormat::same;
  const int dim = p.head_dim.v;
  require(!fp4 || dim % 32 == 0, "an FP4 out needs a head size that is a multiple of 32, got ", dim);
  require(channels(out) == dim, "out must have ", in.v.name(), "'s head size, ", dim, ", got ",
          channels(out));
  // A row of q is read before its own result is written, unless a second slice of V needs it again.
  if (dim > kSliceChannels) require_apart(out, in.q);
  const bool ragged = p.cu_seqlens_q;
  p.out = out.require_rows(fp8 ? 8 : 16).rows(ragged);
  p.out_scale = in.out_scale.only_with(fp8 || fp4, "an FP8 or FP4 output").data<float>();
  require_block_scales(in.out_block_scales, out);
  p.out_block_scales = in.out_block_scales.rows(ragged);
  p.lse = in.lse.rows(ragged);
  p.stats = in.stats.rows(ragged);
  // Each launch counts the words of its own slice.
  if (ragged)
    p.unused_rows = {true, in.clears_unused_softmax && (in.lse || in.stats), {in.clears_unused_out, 0, 0}};
}

void read_scores(const Arguments& in, Problem& p) {
  p.scale = in.scale ? in.scale : float(1 / std::sqrt(double(p.head_dim.qk)));
  p.softcap = in.softcap ? clamp(in.softcap, kLeastSoftcap, kMostSoftcap) : 0;
  p.window_left = in.params.has_window_left ? lesser(in.window_left, kUnbounded) : kUnbounded;
  p.window_right = in.causal                    ? 0
                   : in.params.has_window_right ? lesser(in.window_right, kUnbounded)
                                                : kUnbounded;
  p.alibi_slopes = in.alibi_slopes.by_head();
  if (in.sinks.ndim() > 1)
    p.token_sinks = in.sinks.rows(p.cu_seqlens_q);
  else
    p.sinks = in.sinks.by_head();
  p.batch_invariant = in.batch_invariant;
  if (!in.dropout) return;
  require(!is_8_bit(p.dtype), "dropout needs a q of 16 bits, got ", dtype_name(in.q.dtype()));
  p.dropout = in.dropout;
  p.dropout_seed = in.dropout_seed.data<int64_t>();
}

void check_tree(const Tensor& mask, Problem& p) {
  p.tree_words = mask.size(-1);
  require(0 < p.tree_words && p.tree_words < kUnbounded / 32,
          "tree_mask must have from 1 to 2^24 - 1 words a row, got ", p.tree_words);
  p.tree_mask = token_rows(mask, p);
}

void check_beams(const Tensor& table, Problem& p) {
  const int requests = table.size(0), beams = table.size(1);
  require(int64_t{requests} * beams == p.batch, "cache_indirection must have requests * beams = the batch, ",
          p.batch, ", got ", requests, " * ", beams);
  const int64_t row_stride = table.stride(beams == 1 ? 0 : 1);
  require(requests == 1 || table.stride(0) == beams * row_stride,
          "cache_indirection must have a first stride of beams times its second, ", beams * row_stride,
          ", got ", table.stride(0), kLimit);
  p.cache_indirection = {table.data<int32_t>(), row_stride};
  p.beams = greater(beams, 1);
  p.beam_slots = table.size(2);
}

void check_ring(int kept, int size, Problem& p) {
  p.ring.kept = lesser(kept, kUnbounded);
  if (!size) return;
  const int64_t needed = int64_t{kept} + p.window_left + greater(p.max_seqlen_q, 1);
  require(size >= needed, "ring_size must hold the kept tokens, the window and the queries: ", needed,
          " slots, got ", size);
  require(size <= p.kv_capacity, "ring_size must fit the ", p.kv_capacity,
          " slots of a row of page_table, got ", size);
  p.ring.cycle = Divisor::of(size - kept);
  p.kv_room = p.kv_room ? kUnbounded - 1 : 0;
  p.query_limit.lower_to(size - kept - p.window_left, Demand::ring_queries);
}

// Other lengths meet their limits on the device.
void check_known_lengths(const Problem& p) {
  const auto require_within = [](const Limit& limit, int length) {
    if (length > limit.most)
      refuse(bad_values::text_of(limit.demand), ", ", length, ", but covers ", limit.most);
  };
  if (p.batch == 0 || p.q_tokens == 0 || p.kv_room == 0) return;
  if (!p.cu_seqlens_q && !p.q_lens) require_within(p.query_limit, p.q_tokens);
  if (!p.cu_seqlens_k && !p.kv_lens && !p.kv_starts) require_within(p.key_limit, p.kv_tokens);
}

}  // namespace

Problem check(const Arguments& in) {
  Problem p{};
  check_queries(in, p);
  check_keys_and_values(in, p);
  check_layout(in, p);
  check_results(in, p);
  read_scores(in, p);
  if (in.tree_mask) check_tree(in.tree_mask, p);
  if (in.cache_indirection) check_beams(in.cache_indirection, p);
  check_ring(in.kept_tokens, in.ring_size, p);
  check_precision(in, p);
  if (in.params.variant) p.variant = check_variant(in.params.variant, p, in.read);
  check_patterns(in, p);
  check_known_lengths(p);
  return p;
}

}  // namespace attngen::attention

ATTNGEN_ENTRIES(attention, attention::check, attention::plan, attention::run)
