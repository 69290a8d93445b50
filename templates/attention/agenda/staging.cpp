#include "attention/agenda/staging.h"

#include "attention/agenda/rates.h"

namespace attngen::agenda {
namespace {

// Keys are staged as one run that holds no unused page, for a kernel that knows nothing of caches.
bool can_be_staged(const Problem& problem) {
  constexpr int kMostKvHeads = 128;  // so that rows are counted in an int
  const bool has_gaps =
      problem.mask.blocks.data || problem.ring.kept ||
      (problem.key_ranges.data && (problem.window_left < attention::kUnbounded || problem.chunk.value));
  return !has_gaps && problem.kv_heads <= kMostKvHeads;
}

}  // namespace

int staged_bytes(const Problem& problem, int channels) {
  return is_8_bit(problem.dtype) ? channels : 2 * channels;
}

float staging_row_ns(const Problem& problem) {
  return (stored_bytes(problem) + staged_bytes(problem, problem.head_dim.qk + problem.head_dim.v)) /
         kCopyBytesPerNs;
}

int most_keys_in_use(const Problem& problem) {
  return lesser<int64_t>(problem.kv_capacity, int64_t{problem.window_left} + problem.max_seqlen_q);
}

Problem over_staged_keys(Problem problem) {
  problem.layout = Layout::separate_q_k_v;
  problem.kv_dtype = KvDtype::same;
  problem.page_table = problem.cache_indirection = {};
  problem.ring = {};
  problem.tree_mask = {};  // trees are never staged
  problem.k_block_scales = problem.v_block_scales = {};
  problem.kv_outer = 1;
  problem.unused_rows.is_swept = false;
  return problem;
}

std::optional<prefill::Launch> staged_prefill(const Problem& problem, const prefill::Launch& direct,
                                              const Target& target) {
  // The bounds are seldom reached, and two more launches must be worth it.
  constexpr float kLeastGainOverCopying = 1.4f, kLeastGainNs = 25'000;
  constexpr int kFewestKeys = 1024, kFewestRows = 256;
  const int seeing_tokens = lesser(lesser(problem.max_seqlen_q, problem.window_left),
                                   problem.chunk.value ? problem.chunk.value : attention::kUnbounded);
  // Under a causal mask, a prompt's own keys are seen by half its queries on average.
  const float own_share =
      problem.window_right ? 0 : lesser(float(problem.max_seqlen_q) / problem.kv_capacity, 1.f);
  const float seeing_rows = seeing_tokens * (1 - own_share / 2) * (problem.heads / problem.kv_heads);
  if (seeing_rows < kFewestRows || most_keys_in_use(problem) < kFewestKeys ||
      direct.kernel().backend != Backend::hopper || !can_be_staged(problem))
    return std::nullopt;

  const Problem unpaged = over_staged_keys(problem);
  const Kernel* kernel = prefill::find_kernel(prefill::key_of(unpaged), target);
  if (!kernel || kernel->backend != Backend::hopper || kernel->tiles.dim_v < problem.head_dim.v)
    return std::nullopt;
  const float gain_ns = pair_ns(problem, direct.kernel()) - pair_ns(problem, *kernel);
  const int like_requests = problem.cu_seqlens_q ? problem.q_tokens / problem.max_seqlen_q : problem.batch;
  if (seeing_rows * gain_ns < kLeastGainOverCopying * staging_row_ns(problem) ||
      like_requests * longest_request_ns(problem, gain_ns, target) < kLeastGainNs)
    return std::nullopt;
  return prefill::Launch(unpaged, *kernel, target, direct.schedule().decoded_tokens);
}

}  // namespace attngen::agenda
