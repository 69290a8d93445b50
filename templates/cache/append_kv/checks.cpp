#include "cache/append_kv/checks.h"

#include <algorithm>
#include <climits>
#include <iterator>

#include "host/checks/overlap.h"
#include "host/checks/page_map.h"

namespace attngen::append_kv {
namespace {

constexpr int kMaxDim = kMaxChunks * Chunk::kChannels;
constexpr int kMaxHeads = 1 << 20;
constexpr const char* kHeadAxes = "[batch, tokens, heads, dim] or [tokens, heads, dim]";

bool is_ragged(const Tensor& heads) { return heads.ndim() == 3; }
Shape token_shape(const Tensor& heads) { return heads.leading_shape(heads.ndim() - 2); }

Transfer check_source(const Tensor& source, int dim_multiple) {
  const int heads = source.size(-2), dim = source.size(-1);
  require(0 < dim && dim <= kMaxDim && dim % dim_multiple == 0, source.name(),
          " must have a head size that is a multiple of ", dim_multiple, " up to ", kMaxDim, ", got ", dim,
          kLimit);
  require(heads <= kMaxHeads, source.name(), " must have at most ", kMaxHeads, " heads, got ", heads, kLimit);
  Transfer transfer{};
  transfer.source = source.require_rows().rows(is_ragged(source));
  transfer.heads = heads;
  transfer.chunks = Divisor::of(dim / Chunk::kChannels);
  return transfer;
}

struct Cached {
  const Tensor &source, &cache, scale, block_scales;
};

Transfer check_cached(const Cached& side, int batch) {
  const auto& [source, cache, scale, block_scales] = side;
  const KvDtype format = cache_dtype(cache, source);
  const int channels_in_16_bytes = format == KvDtype::same ? 8 : format == KvDtype::nvfp4 ? 32 : 16;
  Transfer transfer = check_source(source, channels_in_16_bytes);
  const bool is_fp4 = format == KvDtype::nvfp4;
  cache.require_shape({Shape::kAny, Shape::kAny, transfer.heads, source.size(-1) / (is_fp4 ? 2 : 1)},
                      is_fp4 ? "[pages, page_size, kv_heads, dim / 2]" : "[pages, page_size, kv_heads, dim]");
  require_block_scales(block_scales, cache);
  require(scale || format != KvDtype::int8, "an int8 ", cache.name(), " needs ", scale.name(),
          ", without which values would be rounded to whole numbers");
  transfer.destination = cache.require_rows().require_writable().rows();
  transfer.block_scales = block_scales.require_writable().rows();
  transfer.scale = scale.scales(batch, transfer.heads);
  transfer.format = format;
  transfer.is_cached = true;
  return transfer;
}

TokenIndices check_token_indices(const Tensor& indices, const Tensor& heads, bool has_three_rows) {
  if (!indices) return {};
  Shape shape = has_three_rows ? Shape{3} : Shape{};
  if (!is_ragged(heads)) shape = shape.with({heads.size(0)});
  indices.require_dtype({ATTNGEN_INT32, ATTNGEN_INT64})
      .require_shape(shape.with({heads.size(-3)}), has_three_rows ? "[3, ..., tokens]" : "[..., tokens]");
  const Rows rows{indices.data(), is_ragged(heads) ? 0 : indices.byte_stride(-2), indices.byte_stride(-1),
                  has_three_rows ? indices.byte_stride(0) : 0};
  return {rows, indices.dtype() == ATTNGEN_INT64};
}

AngleTable view_of(const Tensor& table) { return {table.data(), table.byte_stride(0), table.byte_stride(1)}; }

bool has_aligned_float4s(const AngleTable& table) {
  return table.frequency_stride == sizeof(float) &&
         (uintptr_t(table.data) | table.position_stride) % sizeof(Chunk) == 0;
}

template <class Params>
bool has_sections(const Params& params) {
  return params.mrope_sections[0] || params.mrope_sections[1] || params.mrope_sections[2];
}

template <class Params>
Sections check_sections(const Params& params, int frequencies) {
  require(has_sections(params) || !params.mrope_interleaved, "mrope_interleaved needs mrope_sections");
  if (!has_sections(params)) return {frequencies, 0, 0, false};
  const auto [time, height, width] = params.mrope_sections;
  require(std::min({time, height, width}) >= 0 && int64_t{time} + height + width == frequencies,
          "mrope_sections must be three counts that sum to rope's ", frequencies, " frequencies, got ", time,
          ", ", height, " and ", width);
  require(params.positions.dtype != ATTNGEN_ABSENT, "mrope_sections needs positions");
  return {time, height, width, params.mrope_interleaved != 0};
}

template <class Params>
Rope read_rope(const Params& params, const TensorReader& reader, const Tensor& heads) {
  constexpr const char* kAxes = "[positions, rotary_dim / 2]";
  const Tensor cos = reader.required("rope's cos", params.rope_cos);
  const Tensor sin = reader.required("rope's sin", params.rope_sin);
  cos.require_dtype({ATTNGEN_FP32, heads.dtype()}).require_ndim(2, kAxes);
  sin.require_dtype_of(cos).require_shape(cos.shape(), kAxes);
  if (cos.empty() || cos.size(1) > heads.size(-1) / 2)
    refuse("rope's cos must have a position and from 1 to ", heads.size(-1) / 2, " frequencies, got shape ",
           cos.shape());

  Rope rope{};
  rope.cos = view_of(cos);
  rope.sin = view_of(sin);
  rope.length = cos.size(0);
  rope.frequencies = cos.size(1);
  rope.is_float32 = cos.dtype() == ATTNGEN_FP32;
  rope.interleaved = params.rope_interleaved;
  rope.sections = check_sections(params, rope.frequencies);
  rope.has_sections = has_sections(params);
  rope.positions =
      check_token_indices(reader.optional("positions", params.positions), heads, has_sections(params));
  const int frequencies_per_chunk = rope.interleaved ? Chunk::kChannels / 2 : Chunk::kChannels;
  rope.takes_wide_loads = rope.is_float32 && !has_sections(params) && has_aligned_float4s(rope.cos) &&
                          has_aligned_float4s(rope.sin) && rope.frequencies % frequencies_per_chunk == 0;
  return rope;
}

void check_rotation(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k,
                    const Tensor& q, const Tensor& q_out, Problem& problem) {
  const bool rotates = params.rope_cos.dtype != ATTNGEN_ABSENT || params.rope_sin.dtype != ATTNGEN_ABSENT;
  q.only_with(rotates, "rope");
  q_out.only_with(bool(q), "q");
  const Tensor positions = reader.optional("positions", params.positions).only_with(rotates, "rope");
  if (!rotates) {
    require(!params.rope_interleaved, "rope_interleaved needs rope");
    require(!has_sections(params), "mrope_sections needs rope");
    require(!params.mrope_interleaved, "mrope_interleaved needs rope");
    return;
  }
  problem.rope = check_rope(params, reader, k);
  require(positions || problem.kv_lens, "rope needs positions when there is a slot_mapping");
  problem.transfers[kKeys].rotates = true;
  if (!q) return;
  q.require_dtype_of(k).require_shape(token_shape(k).with({Shape::kAny, k.size(-1)}), "[..., heads, dim]");
  problem.transfers[kQueries] = check_rotated(q, q_out);
}

void check_apart(const Cached& keys, const Cached& values, const Tensor& q, const Tensor& q_out) {
  const Tensor &k = keys.source, &v = values.source;
  const auto apart_from_tokens = [&](const Tensor& written) { require_apart(written, k, v, q, q_out); };
  require_apart(q_out ? q_out : q, k, v);
  require_apart(keys.cache, values.cache, keys.block_scales, values.block_scales);
  require_apart(values.cache, keys.block_scales, values.block_scales);
  require_apart(keys.block_scales, values.block_scales);
  for (const Cached* side : {&keys, &values}) {
    apart_from_tokens(side->cache);
    apart_from_tokens(side->block_scales);
  }
}

}  // namespace

Problem check_tokens(const Tensor& heads) {
  Problem problem{};
  problem.dtype = activation_dtype(heads);
  heads.require_ndim(is_ragged(heads) ? 3 : 4, kHeadAxes);
  problem.batch = is_ragged(heads) ? 1 : heads.size(0);
  problem.tokens_are_requests = is_ragged(heads);
  const int64_t rows = int64_t{problem.batch} * heads.size(-3);
  require(rows <= INT_MAX - kWarps, heads.name(), " must have at most ", INT_MAX - kWarps, " tokens, got ",
          rows, kLimit);
  problem.rows = int(rows);
  problem.tokens = Divisor::of(std::max(heads.size(-3), 1));
  return problem;
}

Transfer check_rotated(const Tensor& source, const Tensor& out) {
  Transfer transfer = check_source(source, Chunk::kChannels);
  out.require_dtype_of(source).require_shape(source.shape(), "[..., heads, dim]").require_rows();
  if (!is_same_view(out, source)) require_apart(out, source);
  transfer.destination = (out ? out : source).require_writable().rows(is_ragged(source));
  transfer.rotates = true;
  return transfer;
}

void check_sequences(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k,
                     Problem& problem) {
  if (const Tensor offsets = reader.optional("cu_seqlens_q", params.cu_seqlens_q)) {
    k.require_ndim(3, "[tokens, kv_heads, dim] with cu_seqlens_q");
    problem.cu_seqlens = offsets.indices({Shape::kAny}, "[batch + 1]");
    require(!offsets.empty(), "cu_seqlens_q must have batch + 1 offsets, got none");
    problem.batch = offsets.size(0) - 1;
    problem.tokens_are_requests = false;
    if (problem.batch == 0) problem.rows = 0;
  } else if (params.slot_mapping.dtype == ATTNGEN_ABSENT) {
    k.require_ndim(4, "[batch, tokens, kv_heads, dim] without cu_seqlens_q or slot_mapping");
  }
  problem.q_lens = reader.optional("q_lens", params.q_lens).indices({problem.batch}, "[batch]");
}

void check_addressing(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k,
                      const Tensor& k_cache, Problem& problem) {
  const Tensor page_table = reader.optional("page_table", params.page_table);
  const Tensor kv_lens = reader.optional("kv_lens", params.kv_lens);
  const Tensor slot_mapping = reader.optional("slot_mapping", params.slot_mapping);
  if (slot_mapping) {
    require(!page_table && !kv_lens, page_table ? "page_table" : "kv_lens", " excludes slot_mapping");
    const int64_t slots = int64_t{k_cache.size(0)} * k_cache.size(1);
    require(slots <= INT_MAX, "slot_mapping needs a ", k_cache.name(), " of under 2^31 slots, got ", slots,
            kLimit);
  } else {
    require(page_table && kv_lens, "append_kv needs page_table and kv_lens, or slot_mapping");
  }
  const Tensor kv_starts = reader.optional("kv_starts", params.kv_starts);
  problem.page_map =
      check_page_map(k_cache, problem.batch, {page_table, kv_starts, params.kept_tokens, params.ring_size});
  problem.kv_lens = kv_lens.indices({problem.batch}, "[batch]");
  problem.slot_mapping = check_token_indices(slot_mapping, k, false);
}

Rope check_rope(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k) {
  return read_rope(params, reader, k);
}

Problem with_groups(Problem problem) {
  const auto is_wide = [](const Transfer& transfer) { return transfer.chunks.value > kWarpLanes; };
  problem.spans = std::any_of(problem.transfers, std::end(problem.transfers), is_wide) ? kWideSpans : 1;
  for (Transfer& transfer : problem.transfers) {
    transfer.first_group = problem.groups;
    if (transfer.heads == 0) continue;
    transfer.heads_per_pass = problem.spans * kWarpLanes / transfer.chunks.value;
    problem.groups += ceil_div(transfer.heads, transfer.heads_per_pass * (kPasses / problem.spans));
  }
  return problem;
}

Problem check_append(const attngen_append_kv_params& params, const TensorReader& reader) {
  const Tensor k = reader.required("k", params.k), k_cache = reader.required("k_cache", params.k_cache);
  const Tensor v = reader.required("v", params.v), v_cache = reader.required("v_cache", params.v_cache);
  const Tensor q = reader.optional("q", params.q), q_out = reader.optional("q_out", params.q_out);
  const Cached keys{k, k_cache, reader.optional("k_scale", params.k_scale),
                    reader.optional("k_block_scales", params.k_block_scales)};
  const Cached values{v, v_cache, reader.optional("v_scale", params.v_scale),
                      reader.optional("v_block_scales", params.v_block_scales)};
  Problem problem = check_tokens(k);
  check_sequences(params, reader, k, problem);
  problem.transfers[kKeys] = check_cached(keys, problem.batch);
  v.require_dtype_of(k).require_shape(token_shape(k).with({k.size(-2), Shape::kAny}),
                                      "[..., kv_heads, dim_v]");
  v_cache.require_dtype_of(k_cache).require_shape(k_cache.leading_shape(3).with({Shape::kAny}),
                                                  "[pages, page_size, kv_heads, dim_v]");
  problem.transfers[kValues] = check_cached(values, problem.batch);
  check_addressing(params, reader, k, k_cache, problem);
  check_rotation(params, reader, k, q, q_out, problem);
  check_apart(keys, values, q, q_out);
  return with_groups(problem);
}

Problem check_rotate(const attngen_rotate_params& params, const TensorReader& reader) {
  const Tensor x = reader.required("x", params.x);
  Problem problem = check_tokens(x);
  problem.transfers[kQueries] = check_rotated(x, reader.optional("out", params.out));
  reader.required("positions", params.positions);
  problem.rope = read_rope(params, reader, x);
  return with_groups(problem);
}

}  // namespace attngen::append_kv
