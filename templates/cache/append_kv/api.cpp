// Checks and launches append_kv and rotate.
#include <algorithm>

#include "cache/append_kv/checks.h"
#include "generated/arguments/append_kv.h"
#include "generated/keys.h"
#include "host/checks/page_map.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::append_kv {
namespace {

Transfer check_cached(const Tensor& source, const Tensor& cache, const Tensor& scale,
                      const Tensor& block_scales) {
  const KvDtype format = cache_dtype(cache, source);
  const int channels_in_16_bytes = format == KvDtype::same ? 8 : format == KvDtype::nvfp4 ? 32 : 16;
  Transfer transfer = check_source(source, channels_in_16_bytes);
  require(channels(cache) == source.size(-1), cache.name(), " must have ", source.name(), "'s head size, ",
          source.size(-1), ", got ", channels(cache));
  require_block_scales(block_scales, cache);
  require(scale || format != KvDtype::int8, "an int8 ", cache.name(), " needs ", scale.name(),
          ", without which values would be rounded to whole numbers");
  transfer.destination = cache.rows();
  transfer.block_scales = block_scales.rows();
  transfer.scale = scale.by_head();
  transfer.format = format;
  transfer.is_e5m2 = cache.dtype() == ATTNGEN_FP8_E5M2;
  transfer.is_cached = true;
  return transfer;
}

template <class Arguments>
Rope check_mrope(const Arguments& in, const Tokens& tokens) {
  Rope rope = check_rope(in, tokens, in.size.dim);
  const auto [time, height, width] = in.params.mrope_sections;
  rope.has_sections = time || height || width;
  in.positions.require_ndim(tokens.axes() + rope.has_sections, rope.has_sections
                                                                   ? "[3, ..., tokens] with mrope_sections"
                                                                   : "[..., tokens] without mrope_sections");
  if (!rope.has_sections) return rope;
  require(std::min({time, height, width}) >= 0 && int64_t{time} + height + width == rope.frequencies,
          "mrope_sections must be three counts that sum to rope's ", rope.frequencies, " frequencies, got ",
          time, ", ", height, " and ", width);
  rope.sections = {time, height, width, in.mrope_interleaved};
  rope.takes_wide_loads = false;
  return rope;
}

Norm norm_of(const Tensor& source, float eps, const Tensor& weights) {
  return {weights.data<void>(), eps, 1.f / source.size(-1), weights.dtype() == ATTNGEN_FP32};
}

// The first token of each sequence writes its length.
void check_lengths_out(const declared::AppendKv& in, Problem& problem) {
  require(in.size.tokens > 0 && in.size.kv_heads > 0, "kv_lens_out needs a token and a head in k, got shape ",
          in.k.shape());
  problem.kv_lens_out = in.kv_lens_out.data<int32_t>();
  if (in.page_table) return;
  require(in.size.pages >= in.size.batch, "without a page_table, k_cache must have a page for each of ",
          in.size.batch, " sequences, got ", in.size.pages);
  problem.page_map.capacity = problem.page_map.page_size.value;
}

Problem check_append(const declared::AppendKv& in) {
  const Tokens tokens{in.k, /*is_ragged=*/in.k.ndim() == 3};
  Problem problem = check_placed(in, tokens, in.k_cache);
  problem.page_map =
      check_page_map(in.k_cache, in.page_table, in.kv_starts.data<int32_t>(), in.kept_tokens, in.ring_size);
  if (in.kv_lens_out) check_lengths_out(in, problem);
  problem.transfers[kKeys] = check_cached(in.k, in.k_cache, in.k_scale, in.k_block_scales);
  problem.transfers[kValues] = check_cached(in.v, in.v_cache, in.v_scale, in.v_block_scales);
  if (in.rope_cos) {
    problem.rope = check_mrope(in, tokens);
    problem.transfers[kKeys].rotates = true;
  }
  if (in.q) {
    problem.transfers[kQueries] = check_rotated(in.q, in.q_out);
    problem.transfers[kQueries].rotates = bool(in.rope_cos);
    problem.transfers[kQueries].norm = norm_of(in.q, in.norm_eps, in.q_norm_weight);
  }
  problem.transfers[kKeys].norm = norm_of(in.k, in.norm_eps, in.k_norm_weight);
  if (in.norm_v) problem.transfers[kValues].norm = {nullptr, in.norm_eps, 1.f / in.v.size(-1), false};
  return with_groups(problem);
}

Problem check_rotate(const declared::Rotate& in) {
  const Tokens tokens{in.x, /*is_ragged=*/!in.size.has_batch};
  Problem problem = check_tokens(tokens);
  problem.transfers[kQueries] = check_rotated(in.x, in.out);
  problem.rope = check_mrope(in, tokens);
  return with_groups(problem);
}

Plan plan(const Problem& problem, const Target& target) {
  Key key{};
  key.dtype = problem.dtype;
  return single_launch(require_kernel(key, target), problem.rows > 0 && problem.groups > 0);
}

void launch(const Problem& checked, const Call& call) {
  const Plan chosen = plan(checked, call.target);
  if (chosen.kernel_count == 0) return;
  Problem problem = checked;
  problem.alarm = call.alarm;
  const unsigned blocks = deal_groups(problem, call.target.multiprocessors);
  const char* entry_suffix = problem.transfers[kKeys].norm.eps != 0 ? "_norm" : "";
  driver::launch(*chosen.kernels[0], {blocks, kThreads, 0, entry_suffix}, &problem, call);
}

}  // namespace
}  // namespace attngen::append_kv

ATTNGEN_ENTRIES(append_kv, append_kv::check_append, append_kv::plan, append_kv::launch)
ATTNGEN_ENTRIES(rotate, append_kv::check_rotate, append_kv::plan, append_kv::launch)
