#include "generated/keys.h"
#include "generation/decoder/checks.h"
#include "generation/sample/checks.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::decoder {
namespace {

Plan plan_process(const ProcessProblem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.rows > 0);
}

void launch_process(const ProcessProblem& checked, const Call& call) {
  ProcessProblem problem = checked;
  problem.alarm = call.alarm;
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
  return single_launch(require_kernel(Key{}, target), problem.rows > 0, workspace_bytes(problem));
}

void launch_step(const StepProblem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  call.require_workspace(workspace_bytes(checked));
  StepProblem problem = checked;
  problem.alarm = call.alarm;
  problem.processed = processed_in(call.workspace, problem.logits);
  problem.summaries = {problem.processed.data + processed_bytes(problem), problem.logits.spans()};
  sample::launch_both(kernel, "_summarise", problem.logits, problem.rows, &problem, call);
}

}  // namespace
}  // namespace attngen::decoder

ATTNGEN_ENTRIES(process_logits, decoder::check_process, decoder::plan_process, decoder::launch_process)
ATTNGEN_ENTRIES(decoder_step, decoder::check_step, decoder::plan_step, decoder::launch_step)
