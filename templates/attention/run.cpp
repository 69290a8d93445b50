#include "attention/run.h"

#include "decode/launch.h"
#include "prefill/launch.h"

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
};

bool has_no_queries(const Problem& problem) {
  return problem.batch == 0 || problem.q_tokens == 0 || problem.heads == 0;
}

}  // namespace

Plan plan(const Problem& problem, const Target& target) {
  Plan plan;
  if (has_no_queries(problem)) return plan;
  const Launches launches(problem, target);
  if (launches.prefill) plan.add(launches.prefill->kernel());
  if (launches.decode) plan.add(launches.decode->kernel());
  plan.workspace_bytes = launches.workspace_bytes();
  return plan;
}

void run(const Problem& problem, const Call& call) {
  if (has_no_queries(problem)) return;
  const Launches launches(problem, call.target);
  call.require_workspace(launches.workspace_bytes());
  if (launches.prefill) launches.prefill->run(call);
  if (launches.decode) launches.decode->run(call);
}

}  // namespace attngen::attention
