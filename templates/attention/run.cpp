#include "attention/run.h"

#include "attention/planned_call.h"
#include "attention/slices.h"

namespace attngen::attention {
namespace {

// The call as the host alone can plan it. The two kernels run one after the other, in the same workspace.
struct Launches {
  std::optional<decode::Launch> decode;
  std::optional<prefill::Launch> prefill;

  Launches(const Problem& problem, const Target& target) : decode(decode::Launch::plan(problem, target)) {
    if (decode && decode->takes_every_request()) return;
    prefill.emplace(problem, prefill::require_kernel(prefill::key_of(problem), target), target,
                    decode ? decode->schedule().decoded_tokens : 0);
  }

  size_t workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0, prefill ? prefill->workspace_bytes() : 0);
  }
  size_t least_workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0, prefill ? prefill->least_workspace_bytes() : 0);
  }
  bool may_be_planned(const Problem& problem) const {
    return problem.page_table.data && (prefill || problem.shared_prefixes.data);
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

}  // namespace

Plan plan(const Problem& problem, const Target& target) {
  Plan plan;
  if (has_no_queries(problem)) return plan;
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
  if (has_no_queries(problem)) return;
  const Launches launches(slice_of(problem, 0, kSliceChannels), call.target);
  if (launches.may_be_planned(problem) && run_planned(problem, launches, call)) return;
  if (call.needs_planned_workspace || call.workspace_bytes < launches.least_workspace_bytes())
    call.require_workspace(launches.workspace_bytes());
  if (launches.prefill) run_slices(*launches.prefill, problem, call);
  if (launches.decode) run_slices(*launches.decode, problem, call, decode::Company{});
}

}  // namespace attngen::attention
