#include "attention/run.h"

#include "attention/agenda/rates.h"
#include "attention/lists/launch.h"
#include "attention/planned_call.h"
#include "attention/slices.h"
#include "attention/training.h"

namespace attngen::attention {
namespace {

// Planning and a second kernel add about 10 µs to a mixed step. The prefill kernel takes all of one whose
// bounds show that they could not win that back: it is brief, or its prompts are fresh and most of the work.
bool is_left_to_prefill(const Problem& problem, const prefill::Launch& whole, const Target& target) {
  constexpr float kBriefTileNs = 20'000, kBriefCallNs = 36'000;
  if (!problem.page_table.data || !problem.cu_seqlens_q || problem.batch == 1 || problem.batch_invariant ||
      problem.shared_prefixes.data || whole.kernel().backend != Backend::hopper)
    return false;
  const prefill::Tiles& tiles = prefill::tiles_of(whole.kernel());
  const int keys = lesser(problem.kv_capacity, problem.window_left + whole.schedule().tile_tokens.value);
  const float tile_ns = (ceil_div<int>(keys, tiles.keys) + 1) * agenda::prefill_step_ns(problem, tiles);
  const float share_ns = tile_ns / largest_card(target.sm).multiprocessors;  // of the call, for each tile
  if (tile_ns <= kBriefTileNs && share_ns * whole.most_tiles() <= kBriefCallNs) return true;

  const bool is_fresh = problem.kv_capacity - problem.max_seqlen_q <= problem.max_seqlen_q / 8;
  const bool gains_by_staging = problem.kv_dtype != KvDtype::same || is_8_bit(problem.dtype);
  const float longest_prompt_ns =
      agenda::longest_request_ns(problem, agenda::pair_ns(problem, whole.kernel()), target) / 2;
  const float decoding_ns = share_ns * problem.batch * whole.schedule().packs.value;
  return is_fresh && !gains_by_staging && 2 * greater(tile_ns, decoding_ns) <= longest_prompt_ns;
}

// The call as the host alone can plan it. The two kernels run one after the other, in the same workspace.
struct Launches {
  std::optional<decode::Launch> decode;
  std::optional<prefill::Launch> prefill;
  bool needs_no_plan = false;
  size_t sorted_bytes = 0;  // of the prefill kernel's key lists

  Launches(const Problem& problem, const Target& target) : decode(decode::Launch::plan(problem, target)) {
    if (decode && decode->takes_every_request()) return;
    const prefill::Key key = prefill::key_of(problem);
    const Kernel& kernel =
        key.dropout ? require_training_kernel("Dropout", key, target) : prefill::kernel_for(problem, target);
    needs_no_plan = is_left_to_prefill(problem, prefill.emplace(problem, kernel, target, 0), target);
    sorted_bytes = lists::sorted_bytes(problem);
    if (needs_no_plan) decode.reset();
    if (decode) prefill.emplace(problem, kernel, target, decode->schedule().decoded_tokens);
  }

  size_t workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0,
                   prefill ? sorted_bytes + prefill->workspace_bytes() : 0);
  }
  size_t least_workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0,
                   prefill ? sorted_bytes + prefill->least_workspace_bytes() : 0);
  }
  bool may_be_planned(const Problem& problem) const {
    return problem.page_table.data && !needs_no_plan && !sorted_bytes &&
           (prefill || problem.shared_prefixes.data);
  }
};

bool has_no_queries(const Problem& problem) {
  const bool clears_rows = problem.unused_rows.out_words.value || problem.unused_rows.clears_softmax;
  return problem.q_tokens == 0 || (problem.batch == 0 && !clears_rows);
}

// With less workspace than its plan states, a call first does without staging, and then without the planner.
bool run_planned(const Problem& problem, const Launches& launches, const Call& call) {
  for (const bool may_stage : {true, false}) {
    const PlannedCall planned(problem, launches.prefill, launches.decode, call.target, may_stage);
    if (planned.is_empty()) break;
    if (call.needs_planned_workspace) call.require_workspace(planned.workspace_bytes());
    if (call.workspace_bytes < planned.workspace_bytes()) continue;
    planned.run(problem, call);
    return true;
  }
  return false;
}

// With less workspace than its plan states, a call takes smaller passes, or is left to the decode kernel.
bool run_inverted(const Problem& problem, const Call& call) {
  const auto planned = lists::InvertedLaunch::plan(problem, call.target);
  if (planned && call.needs_planned_workspace) call.require_workspace(planned->workspace_bytes());
  const auto launch = planned ? planned->within(call.workspace_bytes, problem) : std::nullopt;
  if (launch) launch->run(problem, call);
  return launch.has_value();
}

}  // namespace

Plan plan(const Problem& problem, const Target& target) {
  Plan plan;
  if (has_no_queries(problem)) return plan;
  if (const auto inverted = lists::InvertedLaunch::plan(problem, target))
    return single_launch(inverted->kernel(), /*has_work=*/true, inverted->workspace_bytes());
  const Launches launches(slice_of(problem, 0, kSliceChannels), target);
  if (launches.may_be_planned(problem)) {
    const PlannedCall planned(problem, launches.prefill, launches.decode, target, /*may_stage=*/true);
    if (!planned.is_empty()) return planned.plan();
  }
  if (launches.prefill) plan.add(launches.prefill->kernel());
  if (launches.decode) plan.add(launches.decode->kernel());
  plan.workspace_bytes = launches.workspace_bytes();
  return plan;
}

void run(const Problem& problem, const Call& call) {
  if (has_no_queries(problem) || run_inverted(problem, call)) return;
  const Launches launches(slice_of(problem, 0, kSliceChannels), call.target);
  if (launches.may_be_planned(problem) && run_planned(problem, launches, call)) return;
  if (call.needs_planned_workspace || call.workspace_bytes < launches.least_workspace_bytes())
    call.require_workspace(launches.workspace_bytes());
  if (launches.sorted_bytes)
    lists::run_sorted(*launches.prefill, problem, call);
  else if (launches.prefill)
    run_slices(*launches.prefill, problem, call);
  if (launches.decode) run_slices(*launches.decode, problem, call, decode::Company{});
}

}  // namespace attngen::attention
