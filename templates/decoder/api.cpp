#include "decoder/checks.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "sample/checks.h"

namespace attngen::decoder {
namespace {

Plan plan_process(const ProcessProblem& problem, const Target& target) {
  const Kernel& kernel = require_kernel(Key{}, target);
  Plan plan;
  if (problem.rows > 0) plan.add(kernel);
  return plan;
}

void launch_process(const ProcessProblem& problem, const Call& call) {
  const unsigned blocks = sample::streaming_blocks(problem.logits, problem.rows);
  driver::launch(require_kernel(Key{}, call.target), {blocks, sample::kStreamThreads, 0, "_process"},
                 &problem, call);
}

// The workspace holds the processed logits, padded to whole spans, and then their summaries.
Logits processed_in(void* workspace, const Logits& logits) {
  const int vocab = logits.spans() * sample::kSpanTokens;
  return {static_cast<char*>(workspace),
          vocab * int64_t{sizeof(float)},
          vocab,
          sample::Format::fp32,
          true,
          logits.segments};
}

size_t processed_bytes(const StepProblem& problem) {
  return problem.rows * processed_in(nullptr, problem.logits).row_stride;
}

size_t workspace_bytes(const StepProblem& problem) {
  return processed_bytes(problem) + sample::Summaries::bytes(problem.rows, problem.logits.spans());
}

Plan plan_step(const StepProblem& problem, const Target& target) {
  Plan plan = plan_process(problem, target);
  plan.workspace_bytes = workspace_bytes(problem);
  return plan;
}

void launch_step(const StepProblem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  call.require_workspace(workspace_bytes(checked));
  StepProblem problem = checked;
  problem.processed = processed_in(call.workspace, problem.logits);
  problem.summaries = {problem.processed.data + processed_bytes(problem), problem.logits.spans()};
  sample::launch_both(kernel, "_summarise", problem.logits, problem.rows, &problem, call);
}

}  // namespace
}  // namespace attngen::decoder

using namespace attngen;

attngen_status attngen_process_logits(const attngen_process_logits_params* params, const attngen_call* call) {
  return run_entry(params, call, decoder::check_process, decoder::launch_process);
}

attngen_status attngen_process_logits_plan(const attngen_process_logits_params* params,
                                           const attngen_call* call, attngen_plan* plan) {
  return plan_entry(params, call, plan, decoder::check_process, decoder::plan_process);
}

attngen_status attngen_decoder_step(const attngen_decoder_step_params* params, const attngen_call* call) {
  return run_entry(params, call, decoder::check_step, decoder::launch_step);
}

attngen_status attngen_decoder_step_plan(const attngen_decoder_step_params* params, const attngen_call* call,
                                         attngen_plan* plan) {
  return plan_entry(params, call, plan, decoder::check_step, decoder::plan_step);
}
