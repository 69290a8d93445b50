#include "attention/run.h"

#include "attention/decode/launch.h"
#include "attention/prefill/launch.h"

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

Problem slice_of(Problem problem, int first_channel) {
  // Moves past channels of which 16 take `bytes`.
  const auto skip = [&](Rows& rows, int bytes) { rows.data += rows.data ? first_channel / 16 * bytes : 0; };
  skip(problem.v, problem.kv_dtype == KvDtype::same ? 32 : problem.kv_dtype == KvDtype::nvfp4 ? 8 : 16);
  skip(problem.v_block_scales, 1);
  const OutputFormat format = problem.output_format;
  const int out_bytes = format == OutputFormat::same ? 32 : format == OutputFormat::nvfp4 ? 8 : 16;
  skip(problem.out, out_bytes);
  skip(problem.out_block_scales, 1);
  problem.head_dim.v = lesser(problem.head_dim.v - first_channel, kSliceChannels);
  if (Divisor& words = problem.unused_rows.out_words; words.value)
    words = Divisor::of(problem.head_dim.v * out_bytes / (16 * 8));
  return problem;
}

bool has_no_queries(const Problem& problem) {
  const bool clears_rows = problem.unused_rows.out_words.value || problem.unused_rows.clears_softmax;
  return problem.q_tokens == 0 || (problem.batch == 0 && !clears_rows);
}

}  // namespace

Plan plan(const Problem& problem, const Target& target) {
  Plan plan;
  if (has_no_queries(problem)) return plan;
  const Launches launches(slice_of(problem, 0), target);
  if (launches.prefill) plan.add(launches.prefill->kernel());
  if (launches.decode) plan.add(launches.decode->kernel());
  plan.workspace_bytes = launches.workspace_bytes();
  return plan;
}

void run(const Problem& problem, const Call& call) {
  if (has_no_queries(problem)) return;
  const Launches launches(slice_of(problem, 0), call.target);
  if (call.needs_planned_workspace || call.workspace_bytes < launches.least_workspace_bytes())
    call.require_workspace(launches.workspace_bytes());
  for (int channel = 0; channel < problem.head_dim.v; channel += kSliceChannels) {
    Problem slice = slice_of(problem, channel);
    slice.alarm = call.alarm;
    if (launches.prefill) launches.prefill->run(slice, call);
    if (launches.decode) launches.decode->run(slice, call);
  }
}

}  // namespace attngen::attention
