#include <cmath>

#include "attngen/sample.h"
#include "generated/keys.h"
#include "generation/sample/apart_reader.h"
#include "generation/sample/checks.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::sample {
namespace {

void check_numbers(const attngen_sample_params& p) {
  require(std::isfinite(p.temperature) && p.temperature >= 0,
          "temperature must be finite and at least 0, got ", p.temperature);
  require(p.top_k >= 0, "top_k must be at least 0, got ", p.top_k);
  require(0 <= p.top_p && p.top_p <= 1, "top_p must be from 0 to 1, got ", p.top_p);
  require(0 <= p.min_p && p.min_p <= 1, "min_p must be from 0 to 1, got ", p.min_p);
}

Problem check(const attngen_sample_params& p, const TensorReader& plain) {
  check_numbers(p);
  ApartReader reader(plain);
  const Tensor logits = reader.required("logits", p.logits);
  Problem problem{};
  problem.logits = logits_of(logits, logits.require_ndim(2, "[rows, vocab]").size(1));
  const int rows = problem.rows = logits.size(0);
  const auto option = [&](const char* name, const attngen_tensor& view, auto fallback) {
    return per_row(reader.optional(name, view), rows, "[rows]", fallback);
  };
  problem.out = per_row<int32_t>(reader.required("out", p.out, Access::write), rows, "[rows]");
  problem.log_probs =
      per_row<float>(reader.optional("log_probs", p.log_probs, Access::write), rows, "[rows]");
  problem.temperature = option("temperature", p.row_temperature, p.temperature);
  problem.top_k = option("top_k", p.row_top_k, p.top_k);
  problem.top_p = option("top_p", p.row_top_p, p.top_p ? p.top_p : 1);
  problem.min_p = option("min_p", p.row_min_p, p.min_p);
  problem.seed = option("seed", p.row_seed, p.seed);
  problem.offset = option("offset", p.row_offset, p.offset);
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
