// Checks and launches mla_append, mla_load, mla_prefix and mla_accumulate.
#include "cache/append_kv/checks.h"
#include "generated/arguments/mla_cache.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "mla/cache/problem.h"

namespace attngen::mla_cache {
namespace {

constexpr int kMostAccumulatedRows = 1 << 30;

int check_width(const Tensor& rows, int most) {
  const int width = rows.size(-1);
  require(0 < width && width <= most && width % Chunk::kChannels == 0, rows.name(),
          " must have a width that is a multiple of ", Chunk::kChannels, " up to ", most, ", got ", width,
          kLimit);
  return width;
}

template <class Arguments>
Cache check_cache(const Arguments& in, int width) {
  const Tensor& cache = in.cache;
  const Format packed = width == mla::V4Rows::kChannels ? Format::v4 : Format::packed;
  const Format format = cache.dtype() == ATTNGEN_UINT8      ? packed
                        : cache.dtype() == ATTNGEN_FP8_E4M3 ? Format::fp8
                                                            : Format::same;
  const mla::ScalesAfter after{bool(in.scales_after_row), bool(in.scales_after_page)};
  require(!in.cache_scale || format == Format::fp8, "cache_scale needs an FP8 cache");
  if (format == Format::v4) return {{}, mla::V4Rows::of(cache, after), format, nullptr};
  const int stored = format == Format::packed ? Packed::kBytes : width;
  require(cache.size(-1) == stored, "cache must have a width of ", stored, ", got ", cache.size(-1));
  mla::refuse_layout(after);
  return {cache.require_rows(16).rows(), {}, format, in.cache_scale.template data<float>()};
}

AppendProblem check_append(const declared::MlaAppend& in) {
  const append_kv::Tokens tokens{in.latent, /*is_ragged=*/in.latent.ndim() == 2};
  const int latent_dim = check_width(in.latent, kMaxLatentDim);
  const int rope_dim = in.k_pe ? check_width(in.k_pe, kMaxRopeDim) : 0;
  AppendProblem problem{};
  problem.latent_chunks = latent_dim / Chunk::kChannels;
  problem.rope_chunks = rope_dim / Chunk::kChannels;
  problem.latent = tokens.rows_of(in.latent);
  problem.k_pe = tokens.rows_of(in.k_pe);
  problem.k_pe_out = tokens.rows_of(in.k_pe_out);
  problem.cache = check_cache(in, latent_dim + rope_dim);
  const bool fits =
      problem.cache.format == Format::packed
          ? latent_dim == Packed::kLatentDim && rope_dim == Packed::kRopeDim
          : problem.cache.format != Format::v4 || !rope_dim || latent_dim == mla::V4Rows::kMixedFp8Channels;
  require(fits, "cache is packed, and so needs widths of 512 + 64, 512 + 0 or 448 + 64, got ", latent_dim,
          " + ", rope_dim);

  append_kv::Problem placed = append_kv::check_placed(in, tokens, in.cache);
  placed.page_map = check_page_map(in.cache, in.page_table);
  if (in.rope_cos) placed.rope = append_kv::check_rope(in, tokens, rope_dim);
  if (in.q_pe) placed.transfers[append_kv::kQueries] = append_kv::check_rotated(in.q_pe, in.q_pe_out);
  problem.tokens = append_kv::with_groups(placed);
  return problem;
}

LoadProblem check_load(const declared::MlaLoad& in) {
  const int width = check_width(in.out, kMaxLatentDim + kMaxRopeDim);
  LoadProblem problem{};
  problem.dtype = activation_dtype(in.out);
  problem.cache = check_cache(in, width);
  require(problem.cache.format != Format::packed || width == Packed::kLatentDim + Packed::kRopeDim,
          "cache is packed, and so out must have a width of 512 + 64 or 512, got ", width);
  require(in.start < INT32_MAX, "start must be from 0 to 2^31 - 2, got ", in.start, kLimit);
  problem.start = in.start;
  problem.count = in.size.count;
  problem.chunks = width / Chunk::kChannels;
  problem.out = {in.out.data(), 0, in.out.byte_stride(0), 0};
  problem.page_map = check_page_map(in.cache, in.page_table);
  problem.kv_lens = {in.kv_lens.data<int32_t>(), int(in.size.batch), problem.page_map.capacity};
  problem.cu_seqlens = in.cu_seqlens.data<int32_t>();
  problem.cu_seqlens_q = in.cu_seqlens_q.data<int32_t>();
  problem.narrowed_q = in.narrowed_q.data<int32_t>();
  return problem;
}

PrefixProblem check_prefix(const declared::MlaPrefix& in) {
  require(in.max_prefix_tokens <= in.covered, "max_prefix_tokens must be from 0 to covered, ", in.covered,
          ", got ", in.max_prefix_tokens);
  PrefixProblem problem{};
  problem.dtype = activation_dtype(in.latent);
  problem.kv_lens = in.kv_lens.data<int32_t>();
  problem.cu_seqlens_q = in.cu_seqlens_q.data<int32_t>();
  problem.batch = in.size.batch;
  problem.tokens = in.size.tokens;
  problem.capacity = in.capacity;
  problem.bound = in.max_prefix_tokens;
  problem.covered = in.covered;
  problem.prefix_lens = in.prefix_lens.data<int32_t>();
  problem.keys = in.k.rows(bool(in.cu_seqlens_q));
  problem.heads = in.k.empty() ? 0 : in.size.heads;
  problem.key_bytes = in.k.element_bytes();
  return problem;
}

AccumulateProblem check_accumulate(const declared::MlaAccumulate& in) {
  const int dim = in.size.dim;
  require(dim > 0 && dim % Chunk::kChannels == 0,
          "part must have a head size that is a positive multiple of ", Chunk::kChannels, ", got ", dim,
          kLimit);
  require(in.size.tokens * in.size.heads <= kMostAccumulatedRows, "part must have at most ",
          kMostAccumulatedRows, " rows, got shape ", in.part.shape(), kLimit);
  AccumulateProblem problem{};
  problem.dtype = activation_dtype(in.latent);
  problem.prefix_lens = {in.prefix_lens.data<int32_t>(), int(in.size.batch), INT32_MAX};
  problem.cu_seqlens_q = in.cu_seqlens_q.data<int32_t>();
  problem.start = in.start;
  problem.count = in.count;
  problem.tokens = in.part.empty() ? 0 : in.size.tokens;
  problem.heads = in.size.heads;
  problem.chunks = dim / Chunk::kChannels;
  while ((1 << problem.lane_bits) < lesser(problem.chunks, kWarpLanes)) ++problem.lane_bits;
  problem.blocks_per_token = Divisor::of(greater(ceil_div(problem.heads, problem.block_heads()), 1));
  problem.format = activation_dtype(in.part) == Dtype::fp16 ? merge::Format::fp16 : merge::Format::bf16;
  problem.part = in.part.rows(/*ragged=*/true);
  problem.part_stats = in.part_stats.rows(true);
  problem.running = in.running.rows(true);
  problem.stats = in.stats.rows(true);
  problem.wide = in.wide.rows(true);
  const bool is_batched = in.out && in.out.ndim() == 4;
  require(!is_batched || in.size.batch * in.out.size(1) == in.size.tokens, "out must have part's ",
          in.size.tokens, " tokens, got shape ", in.out.shape());
  problem.out = in.out.rows(!is_batched);
  problem.out_tokens = Divisor::of(greater(is_batched ? in.out.size(1) : problem.tokens, 1));
  return problem;
}

const Kernel& kernel_for(Dtype dtype, const Target& target) {
  Key key{};
  key.dtype = dtype;
  return require_kernel(key, target);
}

Plan plan_append(const AppendProblem& problem, const Target& target) {
  return single_launch(kernel_for(problem.tokens.dtype, target), problem.tokens.rows > 0);
}

void launch_append(const AppendProblem& checked, const Call& call) {
  const Kernel& kernel = kernel_for(checked.tokens.dtype, call.target);
  if (checked.tokens.rows == 0) return;
  AppendProblem problem = checked;
  problem.tokens.alarm = call.alarm;
  if (problem.tokens.groups > 0)
    problem.query_blocks = append_kv::deal_groups(problem.tokens, call.target.multiprocessors);
  driver::launch(kernel, {problem.query_blocks + ceil_div(problem.tokens.rows, kWarps), kThreads, 0},
                 &problem, call);
}

Plan plan_load(const LoadProblem& problem, const Target& target) {
  return single_launch(kernel_for(problem.dtype, target));
}

void launch_load(const LoadProblem& checked, const Call& call) {
  LoadProblem problem = checked;
  problem.alarm = call.alarm;
  // The two warps after the last row write the offsets.
  const unsigned blocks = ceil_div<int64_t>(problem.count + int64_t{2}, kWarps);
  driver::launch(kernel_for(problem.dtype, call.target),
                 {blocks, kThreads, 0, "_load", /*overlaps_previous=*/true}, &problem, call);
}

Plan plan_prefix(const PrefixProblem& problem, const Target& target) {
  return single_launch(kernel_for(problem.dtype, target));
}

void launch_prefix(const PrefixProblem& checked, const Call& call) {
  PrefixProblem problem = checked;
  problem.alarm = call.alarm;
  driver::launch(kernel_for(problem.dtype, call.target), {1, kWarpLanes, 0, "_prefix"}, &problem, call);
}

Plan plan_accumulate(const AccumulateProblem& problem, const Target& target) {
  return single_launch(kernel_for(problem.dtype, target), problem.tokens > 0);
}

void launch_accumulate(const AccumulateProblem& problem, const Call& call) {
  const Kernel& kernel = kernel_for(problem.dtype, call.target);
  if (problem.tokens == 0) return;
  const unsigned blocks = problem.tokens * problem.blocks_per_token.value;
  driver::launch(kernel, {blocks, kThreads, 0, "_accumulate", /*overlaps_previous=*/true}, &problem, call);
}

}  // namespace
}  // namespace attngen::mla_cache

ATTNGEN_ENTRIES(mla_append, mla_cache::check_append, mla_cache::plan_append, mla_cache::launch_append)
ATTNGEN_ENTRIES(mla_load, mla_cache::check_load, mla_cache::plan_load, mla_cache::launch_load)
ATTNGEN_ENTRIES(mla_prefix, mla_cache::check_prefix, mla_cache::plan_prefix, mla_cache::launch_prefix)
ATTNGEN_ENTRIES(mla_accumulate, mla_cache::check_accumulate, mla_cache::plan_accumulate,
                mla_cache::launch_accumulate)
