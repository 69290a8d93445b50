// Checks and launches mla_append, mla_load and mla_prefix.
#include <utility>

#include "attngen/mla_cache.h"
#include "cache/append_kv/checks.h"
#include "generated/keys.h"
#include "host/checks/overlap.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"
#include "mla/cache/problem.h"

namespace attngen::mla_cache {
namespace {

int check_width(const Tensor& rows, int most) {
  const int width = rows.size(-1);
  require(0 < width && width <= most && width % Chunk::kChannels == 0, rows.name(),
          " must have a width that is a multiple of ", Chunk::kChannels, " up to ", most, ", got ", width,
          kLimit);
  return width;
}

Cache check_cache(const Tensor& cache, const Tensor& scale, const Tensor& activations, int width) {
  cache.require_dtype({activations.dtype(), ATTNGEN_FP8_E4M3, ATTNGEN_UINT8});
  const Format format = cache.dtype() == ATTNGEN_UINT8      ? Format::packed
                        : cache.dtype() == ATTNGEN_FP8_E4M3 ? Format::fp8
                                                            : Format::same;
  cache.require_shape({Shape::kAny, Shape::kAny, 1, format == Format::packed ? Packed::kBytes : width},
                      "[pages, page_size, 1, width]");
  scale.only_with(format == Format::fp8, "an FP8 cache");
  return {cache.require_rows().rows(), format, scale ? scale.one_float() : nullptr};
}

// [..., dim] as [..., 1, dim], which is how append_kv sees tokens.
attngen_tensor as_one_head(attngen_tensor view) {
  if (view.dtype == ATTNGEN_ABSENT) return view;
  const int last = view.ndim++;
  view.shape[last] = std::exchange(view.shape[last - 1], 1);
  view.strides[last] = view.strides[last - 1];
  return view;
}

attngen_append_kv_params shared_fields(const attngen_mla_append_params& params) {
  attngen_append_kv_params shared{};
  shared.k = as_one_head(params.k_pe);
  shared.v = as_one_head(params.latent);
  shared.page_table = params.page_table;
  shared.kv_lens = params.kv_lens;
  shared.slot_mapping = params.slot_mapping;
  shared.cu_seqlens_q = params.cu_seqlens_q;
  shared.q_lens = params.q_lens;
  shared.rope_cos = params.rope_cos;
  shared.rope_sin = params.rope_sin;
  shared.rope_interleaved = params.rope_interleaved;
  shared.positions = params.positions;
  return shared;
}

bool is_given(const attngen_tensor& view) { return view.dtype != ATTNGEN_ABSENT; }

// Checks the tensors that have one row for each token.
AppendProblem check_rows(const attngen_mla_append_params& params, const TensorReader& reader) {
  const Tensor latent = reader.required("latent", params.latent), k_pe = reader.optional("k_pe", params.k_pe);
  const Tensor k_pe_out = reader.optional("k_pe_out", params.k_pe_out).only_with(bool(k_pe), "k_pe");
  activation_dtype(latent);
  const bool is_ragged =
      is_given(params.cu_seqlens_q) || (is_given(params.slot_mapping) && latent.ndim() == 2);
  latent.require_ndim(
      is_ragged ? 2 : 3,
      "[batch, tokens, latent_dim], or [tokens, latent_dim] with cu_seqlens_q or slot_mapping");
  k_pe.require_dtype_of(latent).require_shape(latent.leading_shape(latent.ndim() - 1).with({Shape::kAny}),
                                              "[..., rope_dim]");
  k_pe_out.require_dtype_of(latent).require_shape(k_pe.shape(), "[..., rope_dim]").require_writable();
  const auto rows_of = [&](const Tensor& rows) {
    if (!rows.require_rows()) return Rows{};
    return Rows{rows.data(), is_ragged ? 0 : rows.byte_stride(0), rows.byte_stride(-2), 0};
  };

  AppendProblem problem{};
  problem.latent_chunks = check_width(latent, kMaxLatentDim) / Chunk::kChannels;
  problem.rope_chunks = k_pe ? check_width(k_pe, kMaxRopeDim) / Chunk::kChannels : 0;
  problem.latent = rows_of(latent);
  problem.k_pe = rows_of(k_pe);
  problem.k_pe_out = rows_of(k_pe_out);
  return problem;
}

void check_rotation(const attngen_mla_append_params& params, const attngen_append_kv_params& shared,
                    const TensorReader& reader, append_kv::Problem& tokens) {
  const bool rotates = is_given(params.rope_cos) || is_given(params.rope_sin);
  const Tensor q_pe = reader.optional("q_pe", params.q_pe).only_with(rotates, "rope");
  const Tensor q_pe_out = reader.optional("q_pe_out", params.q_pe_out).only_with(bool(q_pe), "q_pe");
  const Tensor positions = reader.optional("positions", params.positions).only_with(rotates, "rope");
  reader.optional("k_pe_out", params.k_pe_out).only_with(rotates, "rope");
  require(rotates || !params.rope_interleaved, "rope_interleaved needs rope");
  if (!rotates) return;
  require(is_given(params.k_pe), "rope needs k_pe");
  require(positions || tokens.kv_lens, "rope needs positions when there is a slot_mapping");
  const Tensor k_pe = reader.required("k_pe", shared.k);
  tokens.rope = append_kv::check_rope(shared, reader, k_pe);
  if (!q_pe) return;
  q_pe.require_dtype_of(k_pe).require_shape(
      k_pe.leading_shape(k_pe.ndim() - 2).with({Shape::kAny, k_pe.size(-1)}), "[..., heads, rope_dim]");
  tokens.transfers[append_kv::kQueries] = append_kv::check_rotated(q_pe, q_pe_out);
}

// q_pe and k_pe may each be rotated in place.
void check_overlaps(const attngen_mla_append_params& params, const TensorReader& reader) {
  const Tensor latent = reader.required("latent", params.latent), k_pe = reader.optional("k_pe", params.k_pe);
  const Tensor cache = reader.required("cache", params.cache), q_pe = reader.optional("q_pe", params.q_pe);
  const Tensor k_pe_out = reader.optional("k_pe_out", params.k_pe_out);
  const Tensor q_pe_out = is_given(params.q_pe_out) ? reader.required("q_pe_out", params.q_pe_out) : q_pe;
  require_apart(cache, latent, k_pe, q_pe, q_pe_out, k_pe_out);
  require_apart(q_pe_out, latent, k_pe, k_pe_out);
  require_apart(k_pe_out, latent, q_pe);
  if (!is_same_view(q_pe_out, q_pe)) require_apart(q_pe_out, q_pe);
  if (!is_same_view(k_pe_out, k_pe)) require_apart(k_pe_out, k_pe);
}

AppendProblem check_append(const attngen_mla_append_params& params, const TensorReader& reader) {
  AppendProblem problem = check_rows(params, reader);
  const attngen_append_kv_params shared = shared_fields(params);
  const Tensor latent = reader.required("latent", shared.v), cache = reader.required("cache", params.cache);
  const int latent_dim = latent.size(-1), rope_dim = problem.rope_chunks * Chunk::kChannels;
  problem.cache =
      check_cache(cache, reader.optional("cache_scale", params.cache_scale), latent, latent_dim + rope_dim);
  require(problem.cache.format != Format::packed ||
              (latent_dim == Packed::kLatentDim && rope_dim == Packed::kRopeDim),
          "cache is packed, and so needs widths of 512 + 64, got ", latent_dim, " + ", rope_dim);
  require(is_given(params.slot_mapping) || (is_given(params.page_table) && is_given(params.kv_lens)),
          "mla.append needs page_table and kv_lens, or slot_mapping");

  problem.tokens = append_kv::check_tokens(latent);
  append_kv::check_sequences(shared, reader, latent, problem.tokens);
  append_kv::check_addressing(shared, reader, latent, cache.require_writable(), problem.tokens);
  check_rotation(params, shared, reader, problem.tokens);
  check_overlaps(params, reader);
  problem.tokens = append_kv::with_groups(problem.tokens);
  return problem;
}

LoadProblem check_load(const attngen_mla_load_params& params, const TensorReader& reader) {
  const Tensor cache = reader.required("cache", params.cache), out = reader.required("out", params.out);
  const Tensor kv_lens = reader.required("kv_lens", params.kv_lens);
  const Tensor cu_seqlens = reader.required("cu_seqlens", params.cu_seqlens);
  LoadProblem problem{};
  problem.dtype = activation_dtype(out);
  const int width = check_width(out.require_ndim(2, "[count, width]"), kMaxLatentDim + kMaxRopeDim);
  const Tensor scale = reader.optional("cache_scale", params.cache_scale);
  problem.cache = check_cache(cache, scale, out, width);
  if (problem.cache.format == Format::packed)
    out.require_shape({Shape::kAny, Packed::kLatentDim + Packed::kRopeDim}, "[count, width]");
  require(0 <= params.start && params.start < INT32_MAX, "start must be from 0 to 2^31 - 2, got ",
          params.start, kLimit);
  problem.start = params.start;
  problem.count = out.size(0);
  problem.chunks = width / Chunk::kChannels;
  problem.out = {out.require_rows().require_writable().data(), 0, out.byte_stride(0), 0};

  problem.kv_lens = kv_lens.indices({Shape::kAny}, "[batch]");
  problem.batch = kv_lens.size(0);
  const attngen_tensor absent{};
  const Tensor page_table = reader.required("page_table", params.page_table);
  problem.page_map =
      check_page_map(cache, problem.batch, {page_table, reader.optional("kv_starts", absent), 0, 0});
  cu_seqlens.indices({int64_t{problem.batch} + 1}, "[batch + 1]");
  problem.cu_seqlens = cu_seqlens.data<int32_t>();
  require_apart(out, cache, page_table, kv_lens, scale, cu_seqlens);
  require_apart(cu_seqlens, cache, page_table, kv_lens, scale);
  return problem;
}

PrefixProblem check_prefix(const attngen_mla_prefix_params& params, const TensorReader& reader) {
  const Tensor kv_lens = reader.required("kv_lens", params.kv_lens), k = reader.required("k", params.k);
  const Tensor offsets = reader.optional("cu_seqlens_q", params.cu_seqlens_q);
  const Tensor prefix_lens = reader.required("prefix_lens", params.prefix_lens);
  PrefixProblem problem{};
  problem.kv_lens = kv_lens.indices({Shape::kAny}, "[batch]");
  problem.batch = kv_lens.size(0);
  problem.cu_seqlens_q = offsets.indices({int64_t{problem.batch} + 1}, "[batch + 1]");
  prefix_lens.indices({problem.batch}, "[batch]");
  problem.prefix_lens = prefix_lens.data<int32_t>();

  k.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP8_E4M3});
  if (offsets) {
    k.require_ndim(3, "[tokens, heads, dim]");
  } else {
    k.require_shape({problem.batch, Shape::kAny, Shape::kAny, Shape::kAny}, "[batch, tokens, heads, dim]");
  }
  problem.keys = k.require_rows().rows(bool(offsets));
  problem.tokens = k.size(-3);
  problem.heads = k.empty() ? 0 : k.size(-2);
  problem.key_bytes = k.element_bytes();

  problem.dtype = activation_dtype(reader.required("latent", params.latent));
  require(params.capacity >= 0, "capacity must be at least 0, got ", params.capacity);
  problem.capacity = params.capacity;
  require(0 <= params.max_prefix_tokens && params.max_prefix_tokens <= params.covered,
          "max_prefix_tokens must be from 0 to covered, ", params.covered, ", got ",
          params.max_prefix_tokens);
  problem.bound = params.max_prefix_tokens;
  problem.covered = params.covered;
  require_apart(prefix_lens, kv_lens, offsets, k);
  require_apart(k, kv_lens, offsets);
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
  const unsigned blocks = problem.count / kWarps + 1;  // the warp after the last row writes cu_seqlens
  driver::launch(kernel_for(problem.dtype, call.target), {blocks, kThreads, 0, "_load"}, &problem, call);
}

Plan plan_prefix(const PrefixProblem& problem, const Target& target) {
  return single_launch(kernel_for(problem.dtype, target));
}

void launch_prefix(const PrefixProblem& checked, const Call& call) {
  PrefixProblem problem = checked;
  problem.alarm = call.alarm;
  driver::launch(kernel_for(problem.dtype, call.target), {1, kWarpLanes, 0, "_prefix"}, &problem, call);
}

}  // namespace
}  // namespace attngen::mla_cache

ATTNGEN_ENTRIES(mla_append, mla_cache::check_append, mla_cache::plan_append, mla_cache::launch_append)
ATTNGEN_ENTRIES(mla_load, mla_cache::check_load, mla_cache::plan_load, mla_cache::launch_load)
ATTNGEN_ENTRIES(mla_prefix, mla_cache::check_prefix, mla_cache::plan_prefix, mla_cache::launch_prefix)
