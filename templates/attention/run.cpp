#include "attention/run.h"

#include "attention/decode/launch.h"
#include "attention/prefill/launch.h"
#include "attention/slices.h"

namespace attngen::attention {
namespace {

// The two kernels run one after the other, so they use the same workspace.
struct Launches {
  std::optional<decode::Launch> decode;
  std::optional<prefill::Launch> prefill;

  Launches(const Problem& problem, const Target& target) : decode(decode::Launch::plan(problem, target)) {
    if (decode && decode->takes_every_request()) return;
    prefill.emplace(problem, target, decode ? decode->decoded_tokens() : 0);
  }

  size_t workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0, prefill ? prefill->workspace_bytes() : 0);
  }
  size_t least_workspace_bytes() const {
    return greater(decode ? decode->workspace_bytes() : 0, prefill ? prefill->least_workspace_bytes() : 0);
  }
};

template <class Launch>
void run_slices(const Launch& launch, const Problem& problem, const Call& call) {
  const int width = launch.kernel().tiles.dim_v;
  for (int channel = 0; channel < problem.head_dim.v; channel += width) {
    Problem slice = slice_of(problem, channel, width);
    slice.alarm = call.alarm;
    launch.run(slice, call);
  }
}

bool has_no_queries(const Problem& problem) {
  const bool clears_rows = problem.unused_rows.out_words.value || problem.unused_rows.clears_softmax;
  return problem.q_tokens == 0 || (problem.batch == 0 && !clears_rows);
}

}  // namespace

Plan plan(const Problem& problem, const Target& target) {
  Plan plan;
  if (has_no_queries(problem)) return plan;
  const Launches launches(slice_of(problem, 0, kSliceChannels), target);
  if (launches.prefill) plan.add(launches.prefill->kernel());
  if (launches.decode) plan.add(launches.decode->kernel());
  plan.workspace_bytes = launches.workspace_bytes();
  return plan;
}

void run(const Problem& problem, const Call& call) {
  if (has_no_queries(problem)) return;
  const Launches launches(slice_of(problem, 0, kSliceChannels), call.target);
  if (call.needs_planned_workspace || call.workspace_bytes < launches.least_workspace_bytes())
    call.require_workspace(launches.workspace_bytes());
  if (launches.prefill) run_slices(*launches.prefill, problem, call);
  if (launches.decode) run_slices(*launches.decode, problem, call);
}

}  // namespace attngen::attention
