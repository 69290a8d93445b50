// Launches append_kv and rotate.
#include "append_kv/checks.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::append_kv {
namespace {

Plan plan(const Problem& problem, const Target& target) {
  Key key{};
  key.dtype = problem.dtype;
  const Kernel& kernel = require_kernel(key, target);
  Plan plan;
  if (problem.rows > 0 && problem.groups > 0) plan.add(kernel);
  return plan;
}

void launch(const Problem& checked, const Call& call) {
  const Plan chosen = plan(checked, call.target);
  if (chosen.kernel_count == 0) return;
  Problem problem = checked;
  const unsigned blocks = deal_groups(problem, call.target.multiprocessors);
  driver::launch(*chosen.kernels[0], {blocks, kThreads, 0}, &problem, call);
}

}  // namespace
}  // namespace attngen::append_kv

using namespace attngen;

attngen_status attngen_append_kv(const attngen_append_kv_params* params, const attngen_call* call) {
  return run_entry(params, call, append_kv::check_append, append_kv::launch);
}

attngen_status attngen_append_kv_plan(const attngen_append_kv_params* params, const attngen_call* call,
                                      attngen_plan* plan) {
  return plan_entry(params, call, plan, append_kv::check_append, append_kv::plan);
}

attngen_status attngen_rotate(const attngen_rotate_params* params, const attngen_call* call) {
  return run_entry(params, call, append_kv::check_rotate, append_kv::launch);
}

attngen_status attngen_rotate_plan(const attngen_rotate_params* params, const attngen_call* call,
                                   attngen_plan* plan) {
  return plan_entry(params, call, plan, append_kv::check_rotate, append_kv::plan);
}
