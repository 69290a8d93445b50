#include "attention/agenda/staging.h"

#include "attention/agenda/rates.h"
#include "attention/parts/tile.h"

namespace attngen::agenda {
namespace {

// Keys are staged as one run that holds no unused page, for a kernel that knows nothing of caches.
bool can_be_staged(const Problem& problem) {
  constexpr int kMostKvHeads = 128;  // so that rows are counted in an int
  return !problem.ring.kept && problem.kv_heads <= kMostKvHeads;
}

// On average, in the longest possible request. A custom mask is taken to hide half.
float rows_that_see_a_key(const Problem& problem) {
  const float tokens = problem.max_seqlen_q, seen = lesser(problem.reach_left(), problem.kv_capacity);
  // Under a causal mask the first queries see fewer.
  const float short_of = problem.window_right ? 0 : clamp(seen + tokens - problem.kv_capacity, 0.f, seen);
  const float pairs = (tokens * seen - short_of * short_of / 2) * (problem.mask.blocks.data ? .5f : 1);
  return pairs * (problem.heads / problem.kv_heads) / clamp<float>(problem.kv_capacity, 1, seen + tokens);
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
  if (problem.key_ranges.data) return problem.kv_capacity;
  return lesser<int64_t>(problem.kv_capacity, int64_t{problem.window_left} + problem.max_seqlen_q);
}

bool can_stage_all(const Problem& problem, int rows) {
  const attention::Sequence any_request{0, 0, problem.q_tokens, problem.q_tokens};
  const int64_t reach = problem.key_ranges.data ? attention::kUnbounded : problem.window_left;
  const int64_t keys = clamp<int64_t>(reach + problem.q_tokens, 1, greater(problem.kv_room, 1));
  return !problem.cu_seqlens_q && !problem.q_lens && !attention::is_tree(problem, any_request) &&
         keys * problem.kv_heads * problem.batch <= rows;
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
  constexpr float kLeastGainOverCopying = 1.1f, kLeastGainNs = 16'000;
  constexpr int kFewestKeys = 1024, kFewestRows = 256;
  const float seeing_rows = rows_that_see_a_key(problem);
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
