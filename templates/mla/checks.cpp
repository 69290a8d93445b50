#include "mla/checks.h"

#include <cmath>

#include "host/checks/overlap.h"

namespace attngen::mla {
namespace {

constexpr int kMostKeys = 1 << 30, kMostListed = 1 << 22, kMostRows = 1 << 24;
constexpr float kLog2E = float(M_LOG2E);

Rows shifted(Rows rows, int bytes) {
  rows.data += bytes;
  return rows;
}

class Checker {
 public:
  Checker(const attngen_mla_params& params, const TensorReader& reader) : params_(params), reader_(reader) {}

  Problem run() {
    check_queries();
    check_results();
    check_caches();
    if (indices_) {
      check_sparse();
    } else {
      check_dense();
    }
    check_overlaps();
    return problem_;
  }

 private:
  bool is_flat() const { return q_.ndim() == 3; }
  Shape leading() const { return q_.leading_shape(q_.ndim() - 2); }
  Shape rows() const { return q_.leading_shape(q_.ndim() - 1); }

  void check_queries() {
    problem_.dtype = activation_dtype(q_);
    if (cu_seqlens_q_ || (indices_ && is_flat())) {
      q_.require_ndim(3, "[tokens, heads, width]");
    } else {
      q_.require_ndim(4, "[batch, tokens, heads, width]");
    }
    require(q_.size(-2) > 0, "q must have at least one head, got shape ", q_.shape());
    out_.require_dtype_of(q_).require_shape(rows().with({Shape::kAny}), "[..., heads, latent_dim]");
    const int latent = out_.size(-1);
    q_rope_.require_dtype_of(q_).require_shape(rows().with({Shape::kAny}), "[..., heads, rope_dim]");
    if (q_rope_) q_.require_shape(rows().with({latent}), "[..., heads, latent_dim]");
    const int rope = q_rope_ ? q_rope_.size(-1) : q_.size(-1) - latent;
    require((rope == 64 && (latent == 256 || latent == 448)) || (latent == 512 && (rope == 0 || rope == 64)),
            "q and out must have latent_dim + rope_dim of 512+64, 448+64, 256+64 or 512+0, got ", latent, "+",
            rope, kLimit);
    problem_.latent_dim = latent;
    problem_.rope_dim = rope;
    problem_.heads = Divisor::of(q_.size(-2));
    problem_.q[kLatent] = q_.require_rows().rows(is_flat());
    problem_.q[kRope] =
        q_rope_ ? q_rope_.require_rows().rows(is_flat()) : shifted(problem_.q[kLatent], 2 * latent);
  }

  void check_results() {
    require(!lse_ || !stats_, "lse and stats exclude each other, got both");
    lse_.require_dtype({ATTNGEN_FP32}).require_shape(rows(), "[..., heads]").require_writable();
    stats_.require_dtype({ATTNGEN_FP32}).require_shape(rows().with({2}), "[..., heads, 2]");
    problem_.out = out_.require_rows().require_writable().rows(is_flat());
    problem_.lse = lse_.rows(is_flat());
    problem_.stats = stats_.require_rows(4).require_writable().rows(is_flat());
    problem_.clears_out = params_.clears_out;
    problem_.clears_softmax = params_.clears_softmax;

    require(std::isfinite(params_.scale) && params_.scale > 0, "scale must be positive and finite, got ",
            params_.scale);
    problem_.to_log2 = clamp(params_.scale * kLog2E, FLT_MIN, FLT_MAX);
    const int heads = problem_.heads.value;
    problem_.sinks = sinks_.require_shape({heads}, "[heads]").per_head(0, heads);
    problem_.softmax_omits_sinks = params_.softmax_omits_sinks;
  }

  void check_caches() {
    cache_.require_dtype({q_.dtype(), ATTNGEN_FP8_E4M3, ATTNGEN_UINT8});
    const bool packed = cache_.dtype() == ATTNGEN_UINT8, fp8 = cache_.dtype() == ATTNGEN_FP8_E4M3;
    problem_.kv_dtype = packed ? KvDtype::packed : fp8 ? KvDtype::fp8 : KvDtype::same;
    if (packed) {
      require(problem_.dtype == Dtype::bf16, "a packed cache needs q in bfloat16, got float16", kLimit);
      require(problem_.latent_dim == kPackedLatent && problem_.rope_dim == kPackedRope,
              "a packed cache needs q of 512+64 channels, got ", problem_.latent_dim, "+", problem_.rope_dim);
    }
    if (cache_scale_.only_with(fp8, "a float8_e4m3fn cache")) problem_.cache_scale = cache_scale_.one_float();

    cache_rope_.only_with(!packed, "a cache that is not packed").require_dtype_of(cache_);
    Pool& pool = problem_.pools[0] = pool_of(cache_);
    if (!cache_rope_) return;
    const Shape shape = cache_.leading_shape(cache_.ndim() - 1).with({problem_.rope_dim});
    pool.parts[kRope] = rows_of(cache_rope_.require_shape(shape, "[pages, page_size, 1, rope_dim]"));
  }

  // A flat cache has pages of one slot.
  static Rows rows_of(const Tensor& cache) { return cache.require_rows().rows(); }

  Pool pool_of(const Tensor& cache) const {
    const bool packed = problem_.kv_dtype == KvDtype::packed;
    const int width = packed ? kPackedBytes : problem_.latent_dim + (cache_rope_ ? 0 : problem_.rope_dim);
    if (indices_ && cache.ndim() == 3) {
      cache.require_shape({Shape::kAny, 1, width}, "[slots, 1, width]");
    } else {
      cache.require_shape({Shape::kAny, Shape::kAny, 1, width}, "[pages, page_size, 1, width]");
    }
    require(cache.size(1) > 0, cache.name(), " must have a page size of at least 1, got 0");
    Pool pool{};
    pool.parts[kLatent] = rows_of(cache);
    pool.parts[kRope] = shifted(pool.parts[kLatent],
                                packed ? kPackedRopeOffset : problem_.latent_dim * cache.element_bytes());
    pool.pages = cache.size(0);
    pool.page_size = Divisor::of(cache.size(1));
    return pool;
  }

  void check_dense() {
    for (const Tensor* sparse_only : {&counts_, &extra_cache_, &extra_indices_, &extra_counts_}) {
      sparse_only->only_with(false, "indices");
    }
    require(page_table_ && kv_lens_, "page_table and kv_lens must both be given, or else indices");
    int batch = q_.size(0), tokens = q_.size(1);
    if (cu_seqlens_q_) {
      problem_.cu_seqlens_q = cu_seqlens_q_.indices({Shape::kAny}, "[batch + 1]");
      require(cu_seqlens_q_.size(0) > 0, "cu_seqlens_q must have at least one entry, got none");
      require(params_.max_seqlen_q > 0 || q_.empty(), "cu_seqlens_q needs a max_seqlen_q of at least 1, got ",
              params_.max_seqlen_q);
      batch = cu_seqlens_q_.size(0) - 1;
      tokens = lesser(params_.max_seqlen_q, q_.size(0));
      problem_.ragged_tokens = q_.size(0);
    } else {
      require(params_.max_seqlen_q == 0, "max_seqlen_q needs cu_seqlens_q");
    }
    require(int64_t{tokens} * problem_.heads.value <= kMostRows, "q must have at most ", kMostRows,
            " tokens times heads in a sequence, got shape ", q_.shape(), kLimit);
    problem_.requests = q_.empty() ? 0 : batch;
    problem_.tokens = Divisor::of(greater(tokens, 1));
    problem_.page_table = page_table_.index_table({batch, Shape::kAny}, "[batch, pages]");
    problem_.kv_lens = kv_lens_.indices({batch}, "[batch]");
    problem_.schedule = schedule_.indices({int64_t{batch} + 1}, "[batch + 1]");
    problem_.pools[0].room = int(lesser<int64_t>(int64_t{page_table_.size(1)} * cache_.size(1), kMostKeys));
    problem_.causal = params_.causal;
  }

  void check_sparse() {
    for (const Tensor* dense_only : {&page_table_, &kv_lens_, &schedule_, &cu_seqlens_q_}) {
      dense_only->only_with(false, "a call without indices");
    }
    require(!params_.causal, "causal needs a call without indices: list only the keys that a query may see");
    require(params_.max_seqlen_q == 0, "max_seqlen_q needs cu_seqlens_q");
    const int tokens = q_.size(-3);
    const int64_t queries = int64_t{tokens} * (is_flat() ? 1 : q_.size(0));
    require(queries <= kMostKeys && problem_.heads.value <= kMostRows, "q must have at most ", kMostKeys,
            " tokens and ", kMostRows, " heads, got shape ", q_.shape(), kLimit);
    problem_.sparse = true;
    problem_.requests = int(queries);
    problem_.tokens = Divisor::of(greater(tokens, 1));
    check_lists(problem_.pools[0], indices_, counts_);

    extra_cache_.only_with(bool(extra_indices_), "extra_indices")
        .only_with(!cache_rope_, "a call without cache_rope");
    extra_indices_.only_with(bool(extra_cache_), "extra_cache");
    extra_counts_.only_with(bool(extra_indices_), "extra_indices");
    if (!extra_cache_) return;
    problem_.pools[1] = pool_of(extra_cache_.require_dtype_of(cache_));
    check_lists(problem_.pools[1], extra_indices_, extra_counts_);
  }

  void check_lists(Pool& pool, const Tensor& indices, const Tensor& counts) const {
    const auto by_query = [&](const Tensor& tensor) {
      if (!tensor) return Rows{};
      return Rows{tensor.data(), is_flat() ? 0 : tensor.byte_stride(0), tensor.byte_stride(!is_flat()), 0};
    };
    indices.indices(leading().with({Shape::kAny}), "[..., n]");
    require(indices.size(-1) <= kMostListed, indices.name(), " must list at most ", kMostListed,
            " keys for a query, got ", indices.size(-1), kLimit);
    pool.room = indices.size(-1);
    pool.indices = by_query(indices);
    pool.counts = by_query(counts.require_dtype({ATTNGEN_INT32}).require_shape(leading(), "[...]"));
  }

  void check_overlaps() const {
    const Tensor& softmax = lse_ ? lse_ : stats_;
    require_apart(out_, softmax);
    for (const Tensor* written : {&out_, &softmax}) {
      require_apart(*written, q_, q_rope_, cache_, cache_rope_, cache_scale_, sinks_, page_table_, kv_lens_,
                    schedule_, cu_seqlens_q_, indices_, counts_, extra_cache_, extra_indices_, extra_counts_);
    }
  }

  const attngen_mla_params& params_;
  const TensorReader& reader_;
  const Tensor q_ = reader_.required("q", params_.q), out_ = reader_.required("out", params_.out);
  const Tensor q_rope_ = reader_.optional("q_rope", params_.q_rope);
  const Tensor lse_ = reader_.optional("lse", params_.lse), stats_ = reader_.optional("stats", params_.stats);
  const Tensor sinks_ = reader_.optional("sinks", params_.sinks);
  const Tensor cache_scale_ = reader_.optional("cache_scale", params_.cache_scale);
  const Tensor cache_ = reader_.required("cache", params_.cache);
  const Tensor cache_rope_ = reader_.optional("cache_rope", params_.cache_rope);
  const Tensor page_table_ = reader_.optional("page_table", params_.page_table);
  const Tensor kv_lens_ = reader_.optional("kv_lens", params_.kv_lens);
  const Tensor schedule_ = reader_.optional("schedule", params_.schedule);
  const Tensor cu_seqlens_q_ = reader_.optional("cu_seqlens_q", params_.cu_seqlens_q);
  const Tensor indices_ = reader_.optional("indices", params_.indices);
  const Tensor counts_ = reader_.optional("counts", params_.counts);
  const Tensor extra_cache_ = reader_.optional("extra_cache", params_.extra_cache);
  const Tensor extra_indices_ = reader_.optional("extra_indices", params_.extra_indices);
  const Tensor extra_counts_ = reader_.optional("extra_counts", params_.extra_counts);
  Problem problem_{};
};

}  // namespace

Problem check(const attngen_mla_params& params, const TensorReader& reader) {
  return Checker(params, reader).run();
}

ScheduleParams check_schedule(const attngen_mla_schedule_params& params, const TensorReader& reader) {
  const Tensor kv_lens = reader.required("kv_lens", params.kv_lens);
  const Tensor schedule = reader.required("schedule", params.schedule);
  const int32_t* lengths = kv_lens.indices({Shape::kAny}, "[batch]");
  schedule.indices({int64_t{kv_lens.size(0)} + 1}, "[batch + 1]");
  require_apart(schedule, kv_lens);
  return {lengths, schedule.data<int32_t>(), kv_lens.size(0)};
}

}  // namespace attngen::mla
