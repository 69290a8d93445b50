#include "generated/arguments/sample.h"
#include "generated/keys.h"
#include "generation/sample/checks.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::sample {
namespace {

Problem check(const declared::Sample& in) {
  Problem problem{};
  problem.logits = logits_of(in.logits, in.size.vocab);
  problem.rows = in.size.rows;
  problem.out = per_row<int32_t>(in.out);
  problem.log_probs = per_row<float>(in.log_probs);
  problem.temperature = per_row(in.row_temperature, in.temperature);
  problem.top_k = per_row(in.row_top_k, in.top_k);
  problem.top_p = per_row(in.row_top_p, in.top_p ? in.top_p : 1);
  problem.min_p = per_row(in.row_min_p, in.min_p);
  problem.seed = per_row(in.row_seed, in.seed);
  problem.offset = per_row(in.row_offset, in.offset);
  return problem;
}

size_t workspace_bytes(const Problem& problem) {
  return Summaries::bytes(problem.rows, problem.logits.spans());
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.rows > 0, workspace_bytes(problem));
}

void launch(const Problem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  call.require_workspace(workspace_bytes(checked));
  Problem problem = checked;
  problem.alarm = call.alarm;
  problem.summaries = {call.workspace, problem.logits.spans()};
  // Two blocks of the entry point for lists share a multiprocessor.
  const int k = problem.top_k.fallback;
  const bool is_listed = !problem.top_k.data && 0 < k && k <= kChoiceThreads && k < problem.logits.vocab;
  const bool may_reject = !is_listed && (problem.top_p.data || problem.top_p.fallback < 1);
  problem.is_paired = may_reject && problem.rows <= call.target.multiprocessors / 2 &&
                      driver::largest_cluster(kernel, {2, kChoiceThreads, 0}, call.target) >= 2;
  launch_both(kernel, "_summarise", problem.logits, problem.rows, &problem, call,
              is_listed && problem.rows > call.target.multiprocessors ? "_listed" : "",
              problem.is_paired ? 2 : 1);
}

}  // namespace
}  // namespace attngen::sample

ATTNGEN_ENTRIES(sample, sample::check, sample::plan, sample::launch)
