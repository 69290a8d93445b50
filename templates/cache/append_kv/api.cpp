// Launches append_kv and rotate.
#include "cache/append_kv/checks.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::append_kv {
namespace {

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
  driver::launch(*chosen.kernels[0], {blocks, kThreads, 0}, &problem, call);
}

}  // namespace
}  // namespace attngen::append_kv

ATTNGEN_ENTRIES(append_kv, append_kv::check_append, append_kv::plan, append_kv::launch)
ATTNGEN_ENTRIES(rotate, append_kv::check_rotate, append_kv::plan, append_kv::launch)
