#include "attention/shared/launch.h"

#include "attention/agenda/rates.h"
#include "attention/dispatch_key.h"
#include "host/driver.h"

namespace attngen::shared {
namespace {

const Kernel* kernel_for(Target target) {
  target.backend = Backend::any;
  return shared_prefixes::find_kernel({}, target);
}

int query_bytes(const Problem& problem) { return problem.head_dim.qk * (is_8_bit(problem.dtype) ? 1 : 2); }

// The keys that sharing must spare the batch, to make up for a kernel of its own.
int fewest_saved_keys(const Problem& problem) {
  constexpr float kFewestBytes = 16e6;
  return int(kFewestBytes / (agenda::stored_bytes(problem) * problem.kv_heads)) + 1;
}

// A group has one set of scales.
bool has_scales_by_request(const Problem& problem) {
  return problem.q_scale.sequence_stride || problem.k_scale.sequence_stride ||
         problem.v_scale.sequence_stride;
}

// Each group is a ragged sequence whose queries see all of its keys. Its tensors are yet to be placed.
Problem of_groups(Problem problem, int most_tokens) {
  static const int32_t kRagged = 0;
  problem.q_tokens = problem.max_seqlen_q = most_tokens;
  problem.q = {nullptr, 0, int64_t{problem.heads} * query_bytes(problem), query_bytes(problem)};
  problem.cu_seqlens_q = &kRagged;
  problem.q_lens = nullptr;
  problem.window_left = problem.window_right = attention::kUnbounded;
  problem.tree_mask = problem.token_sinks = {};
  problem.output_format = attention::OutputFormat::same;
  problem.unused_rows = {};
  return problem;
}

}  // namespace

std::optional<Launch> Launch::plan(const Problem& problem, const decode::Launch& decode, const Target& target,
                                   attention::WorkspaceLayout& layout) {
  if (!problem.shared_prefixes.data || has_scales_by_request(problem) ||
      problem.head_dim.v > decode.kernel().tiles.dim_v || !kernel_for(target))
    return std::nullopt;
  const int most_keys = lesser(problem.kv_capacity, problem.window_left);
  if (most_keys < kFewestKeys || int64_t{problem.batch - 1} * most_keys < fewest_saved_keys(problem))
    return std::nullopt;

  const int64_t tokens = int64_t{problem.batch} * decode.usual_tokens();
  const Problem groups =
      of_groups(problem, problem.cu_seqlens_q ? lesser<int64_t>(tokens, problem.q_tokens) : tokens);
  prefill::Key key = prefill::key_of(groups);
  key.mask = attention::mask_of(problem);  // which a spec surely lists; every kernel has them all
  const Kernel* kernel = prefill::find_kernel(key, target);
  if (!kernel || !prefill::tiles_of(*kernel).splits_keys || kernel->tiles.dim_v < problem.head_dim.v)
    return std::nullopt;
  const prefill::Launch prefill(groups, *kernel, target, 0);
  if (!agenda::Launch::is_possible(groups, prefill, target)) return std::nullopt;
  return Launch(problem, groups, prefill, decode, target, layout);
}

Launch::Launch(const Problem& problem, const Problem& groups, const prefill::Launch& prefill,
               const decode::Launch& decode, const Target& target, attention::WorkspaceLayout& layout)
    : kernel_(kernel_for(target)),
      decoded_tokens_(decode.usual_tokens()),
      most_tokens_(groups.q_tokens),
      heads_(problem.heads),
      channels_(decode.kernel().tiles.dim_v) {
  // There is room for one group of all requests, or for small groups that fill a few waves.
  constexpr int kMostWaves = 4;
  const prefill::Schedule& schedule = prefill.schedule();
  const int of_one_group = schedule.tile_tokens.ceiling(most_tokens_);
  most_strip_tiles_ = clamp(kMostWaves * target.multiprocessors / schedule.packs.value, of_one_group,
                            of_one_group + problem.batch / 2);
  agenda_.emplace(groups, prefill, std::nullopt, target, layout, most_strip_tiles_ * schedule.packs.value);

  layout.reserve(members_, problem.batch);
  layout.reserve(origins_, most_tokens_);
  layout.reserve(cu_seqlens_q_, problem.batch + 1);
  layout.reserve(kv_lens_, problem.batch);
  layout.reserve(q_, most_tokens_ * groups.q.token_stride);
  layout.reserve(own_, size_t(most_tokens_) * heads_ * OwnResults::row_floats(channels_));
}

void Launch::plan_groups(const Problem& problem, const Call& call) const {
  const GatherParams params{members_.in(call),
                            origins_.in(call),
                            cu_seqlens_q_.in(call),
                            kv_lens_.in(call),
                            q_.in(call),
                            Divisor::of(query_bytes(problem) / 16),
                            decoded_tokens_,
                            most_tokens_,
                            most_strip_tiles_,
                            agenda_->direct().schedule().tile_tokens,
                            fewest_saved_keys(problem),
                            problem};
  const int threads = greater(round_up(problem.batch, 32), kernel_->tiles.threads);
  driver::launch(*kernel_, {unsigned(problem.batch), threads, 0, "_gather", /*overlaps_previous=*/true},
                 &params, call);
  agenda_->plan(placed_groups(problem, call), nullptr, nullptr, call);
}

void Launch::attend(const Problem& problem, const Call& call) const {
  agenda_->attend(placed_groups(problem, call), call);
}

Problem Launch::placed_groups(const Problem& problem, const Call& call) const {
  Problem groups = of_groups(problem, most_tokens_);
  groups.q.data = q_.in(call);
  groups.out = groups.q;  // never written
  groups.cu_seqlens_q = cu_seqlens_q_.in(call);
  groups.kv_lens = kv_lens_.in(call);
  return groups;
}

void Launch::combine(const Problem& problem, const Call& call) const {
  agenda_->combine(problem, {origins_.in(call), own_results(call)}, call);
}

}  // namespace attngen::shared
