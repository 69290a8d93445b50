#include "mla/checks.h"

#include <cmath>

namespace attngen::mla {
namespace {

constexpr int kMostKeys = 1 << 30, kMostListed = 1 << 22, kMostRows = 1 << 24;
constexpr float kMostSoftcap = 0x1p60f;  // beyond it and its reciprocal, float32 shows no difference

Rows shifted(Rows rows, int bytes) {
  rows.data += bytes;
  return rows;
}

bool has_flat_queries(const declared::Mla& in) { return in.q.ndim() == 3; }

void check_queries(const declared::Mla& in, Problem& problem) {
  const bool flat = has_flat_queries(in);
  require(in.size.heads > 0, "q must have at least one head, got shape ", in.q.shape());
  const int latent = in.size.latent_dim, width = in.size.width;
  require(!in.q_rope || width == latent, "with q_rope, q must have out's ", latent, " channels, got ", width);
  const int rope = in.q_rope ? in.q_rope.size(-1) : width - latent;
  require((rope == 64 && (latent == 256 || latent == 448)) || (latent == 512 && (rope == 0 || rope == 64)),
          "q and out must have latent_dim + rope_dim of 512+64, 448+64, 256+64 or 512+0, got ", latent, "+",
          rope, kLimit);
  problem.dtype = activation_dtype(in.q);
  problem.latent_dim = latent;
  problem.rope_dim = rope;
  problem.heads = Divisor::of(in.size.heads);
  problem.q[kLatent] = in.q.rows(flat);
  problem.q[kRope] = in.q_rope ? in.q_rope.rows(flat) : shifted(problem.q[kLatent], 2 * latent);
}

bool is_sparse(const declared::Mla& in) { return in.indices || in.ranges; }

KvDtype kv_dtype_of(const Tensor& cache, const Problem& problem) {
  if (cache.dtype() != ATTNGEN_UINT8) return cache.dtype() == ATTNGEN_FP8_E4M3 ? KvDtype::fp8 : KvDtype::same;
  return problem.rope_dim        ? KvDtype::packed
         : cache.size(-1) == 584 ? KvDtype::packed_v4
                                 : KvDtype::packed_v41;
}

// A flat cache has pages of one slot.
Pool pool_of(const declared::Mla& in, const Tensor& cache, const Problem& problem) {
  require(cache.size(1) > 0, cache.name(), " must have a page size of at least 1, got 0");
  const ScalesAfter after{bool(in.scales_after_row), bool(in.scales_after_page)};
  Pool pool{};
  if (problem.kv_dtype == KvDtype::packed_v4 || problem.kv_dtype == KvDtype::packed_v41) {
    const V4Rows rows = V4Rows::of(cache, after);
    require(kv_dtype_of(cache, problem) == problem.kv_dtype,
            "rows of 584 bytes share a call with no others, got ", in.cache.size(-1), " and ",
            cache.size(-1));
    pool.parts[kLatent] = rows.values, pool.parts[kScales] = rows.scales;
    pool.is_fp4 = rows.format == V4Format::fp4;
  } else {
    const bool packed = problem.kv_dtype == KvDtype::packed;
    const int row = packed ? kPackedBytes : problem.latent_dim + (in.cache_rope ? 0 : problem.rope_dim);
    require(cache.size(-1) == row, cache.name(), " must have a last axis of ", row, ", got shape ",
            cache.shape());
    refuse_layout(after);
    pool.parts[kLatent] = cache.require_rows(16).rows();
    pool.parts[kRope] =
        shifted(cache.rows(), packed ? kPackedRopeOffset : problem.latent_dim * cache.element_bytes());
  }
  pool.pages = cache.size(0);
  pool.page_size = Divisor::of(cache.size(1));
  return pool;
}

void check_cache(const declared::Mla& in, Problem& problem) {
  const Tensor& cache = in.cache;
  const bool packed = cache.dtype() == ATTNGEN_UINT8, fp8 = cache.dtype() == ATTNGEN_FP8_E4M3;
  problem.kv_dtype = kv_dtype_of(cache, problem);
  if (packed) {
    require(problem.dtype == Dtype::bf16, "a packed cache needs q in bfloat16, got float16", kLimit);
    require(problem.latent_dim == kPackedLatent, "a packed cache needs q of 512+64 or 512+0 channels, got ",
            problem.latent_dim, "+", problem.rope_dim);
  }
  problem.cache_scale = in.cache_scale.only_with(fp8, "a float8_e4m3fn cache").data<float>();
  in.cache_rope.only_with(!packed, "a cache that is not packed");

  if (!in.indices) cache.require_ndim(4, "[pages, page_size, 1, row]");
  problem.pools[0] = pool_of(in, cache, problem);
  if (!in.cache_rope) return;
  const Shape shape = cache.leading_shape(cache.ndim() - 1).with({problem.rope_dim});
  problem.pools[0].parts[kRope] =
      in.cache_rope.require_shape(shape, "[pages, page_size, 1, rope_dim]").rows();
}

void check_dense(const declared::Mla& in, Problem& problem) {
  int tokens = in.size.tokens;
  if (in.cu_seqlens_q) {
    require(in.max_seqlen_q > 0 || in.q.empty(), "cu_seqlens_q needs a max_seqlen_q of at least 1, got ",
            in.max_seqlen_q);
    problem.cu_seqlens_q = in.cu_seqlens_q.data<int32_t>();
    problem.ragged_tokens = tokens;
    tokens = lesser(in.max_seqlen_q, tokens);
  }
  require(tokens * in.size.heads <= kMostRows, "q must have at most ", kMostRows,
          " tokens times heads in a sequence, got shape ", in.q.shape(), kLimit);
  problem.requests = in.q.empty() ? 0 : in.size.batch;
  problem.tokens = Divisor::of(greater(tokens, 1));
  problem.page_table = in.page_table.table();
  problem.kv_lens = in.kv_lens.data<int32_t>();
  problem.schedule = in.schedule.data<int32_t>();
  problem.claims = in.shared_prefixes.table();
  problem.pools[0].room = int(lesser<int64_t>(in.size.pages * in.cache.size(1), kMostKeys));
  problem.causal = in.causal;
}

Rows by_query(const Tensor& tensor, bool flat) {
  return tensor ? Rows{tensor.data(), flat ? 0 : tensor.byte_stride(0), tensor.byte_stride(!flat), 0}
                : Rows{};
}

void check_lists(const Tensor& indices, const Tensor& counts, bool flat, Pool& pool) {
  if (!indices) return;
  require(indices.size(-1) <= kMostListed, indices.name(), " must list at most ", kMostListed,
          " keys for a query, got ", indices.size(-1), kLimit);
  pool.room = indices.size(-1);
  pool.indices = by_query(indices, flat);
  pool.counts = by_query(counts, flat);
}

void check_ranges(const declared::Mla& in, const Tensor& ranges, const Tensor& table, int longest,
                  Pool& pool) {
  if (!ranges) return;
  require(in.size.width == in.size.latent_dim && !in.q_rope, "ranges need a rope_dim of 0", kLimit);
  require(longest <= kMostListed, "a range must have at most ", kMostListed, " keys, got a longest of ",
          longest, kLimit);
  require(in.sequences || table.size(0) == in.size.batch, table.name(), " must have a row for each of q's ",
          in.size.batch, " sequences, unless `sequences` is given, got ", table.size(0));
  pool.room = longest;
  pool.ranges = by_query(ranges, has_flat_queries(in));
  pool.range_table = table.table();
  pool.range_sequences = table.size(0);
  pool.range_capacity = int(lesser<int64_t>(int64_t{table.size(1)} * pool.page_size.value, kMostKeys));
}

InverseRope check_inverse_rope(const declared::Mla& in) {
  const Tensor &cos = in.inverse_cos, &sin = in.inverse_sin;
  require(!cos.empty() && cos.size(1) <= InverseRope::kMostFrequencies,
          "inverse_rope's cos must have a position and from 1 to ", InverseRope::kMostFrequencies,
          " frequencies, got shape ", cos.shape());
  require(in.size.width == in.size.latent_dim && !in.q_rope, "inverse_rope needs a rope_dim of 0", kLimit);
  return {by_query(cos, false),
          by_query(sin, false),
          cos.size(0),
          cos.size(1),
          by_query(in.positions, has_flat_queries(in)),
          in.positions.dtype() == ATTNGEN_INT64};
}

void check_sparse(const declared::Mla& in, Problem& problem) {
  const bool flat = has_flat_queries(in);
  const int64_t queries = in.size.batch * in.size.tokens;
  require(queries <= kMostKeys && in.size.heads <= kMostRows, "q must have at most ", kMostKeys,
          " tokens and ", kMostRows, " heads, got shape ", in.q.shape(), kLimit);
  problem.sparse = true;
  problem.batch_invariant = in.batch_invariant;
  problem.holes_are_nan = in.holes_are_nan;
  require(!in.holes_are_nan || !in.extra_cache || in.size.width + (in.q_rope ? 1 : 0) == in.size.latent_dim,
          "holes_are_nan with extra_cache needs a rope_dim of 0", kLimit);
  problem.requests = int(queries);
  problem.tokens = Divisor::of(greater<int>(in.size.tokens, 1));
  check_lists(in.indices, in.counts, flat, problem.pools[0]);
  check_ranges(in, in.ranges, in.range_table, in.longest_range, problem.pools[0]);
  problem.sequences = by_query(in.sequences, flat);
  if (in.inverse_cos) problem.inverse_rope = check_inverse_rope(in);
  if (!in.extra_cache) return;
  if (in.extra_ranges) in.extra_cache.require_ndim(4, "[pages, page_size, 1, row]");
  problem.pools[1] = pool_of(in, in.extra_cache, problem);
  check_lists(in.extra_indices, in.extra_counts, flat, problem.pools[1]);
  check_ranges(in, in.extra_ranges, in.extra_range_table, in.extra_longest_range, problem.pools[1]);
}

void read_scales(const declared::Mla& in, Problem& problem) {
  const float softcap = clamp(in.softcap, 1 / kMostSoftcap, kMostSoftcap);
  problem.to_log2 = clamp((in.softcap ? softcap : in.scale) * kLog2E, FLT_MIN, FLT_MAX);
  problem.to_tanh = in.softcap ? clamp(in.scale / softcap, FLT_MIN, FLT_MAX) : 0;
}

}  // namespace

Problem check(const declared::Mla& in) {
  Problem problem{};
  check_queries(in, problem);
  check_cache(in, problem);
  (is_sparse(in) ? check_sparse : check_dense)(in, problem);

  const bool flat = has_flat_queries(in);
  problem.out = in.out.rows(flat);
  problem.lse = in.lse.rows(flat);
  problem.stats = in.stats.rows(flat);
  problem.max_scores = in.max_scores.rows(flat);
  problem.flips_empty_lse = in.flips_empty_lse;
  problem.clears_out = in.clears_out;
  problem.clears_softmax = in.clears_softmax;
  read_scales(in, problem);
  problem.sinks = in.sinks.by_head();
  problem.softmax_omits_sinks = in.softmax_omits_sinks;
  return problem;
}

ScheduleParams check_schedule(const declared::MlaSchedule& in) {
  return {in.kv_lens.data<int32_t>(), in.schedule.data<int32_t>(), int(in.size.batch)};
}

}  // namespace attngen::mla
