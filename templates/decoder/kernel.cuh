#pragma once

#include "decoder/process.cuh"
#include "decoder/update.cuh"
#include "ptx/dependent_launch.cuh"

namespace attngen::decoder {

DEVICE sample::Options options_of(const StepProblem& p, int slot) {
  const float temperature = p.requests.temperature.at(slot) > 0;  // the logits are divided by now
  const float top_p = p.current_top_p.data ? p.current_top_p.at(slot) : p.top_p.at(slot);
  return sample::Options(temperature, p.top_k.at(slot), top_p, p.min_p.at(slot), p.seed.at(slot),
                         p.requests.generated(slot), p.log_probs || p.cum_log_probs.data, p.logits.vocab);
}

DEVICE void run_process(const ProcessProblem& problem) {
  const Segment segment(problem.logits);
  const int slot = problem.requests.slot_of(segment.row);
  LaneLogits x[kWarpSpans];
  if (slot != kNoSlot) process(problem, segment, slot, x);
}

DEVICE void run_summarise(const StepProblem& problem) {
  ptx::let_next_kernel_start();
  const Segment segment(problem.logits);
  const int slot = problem.requests.slot_of(segment.row);
  if (!problem.generates(slot)) return;
  LaneLogits x[kWarpSpans];
  process(problem, segment, slot, x);
  sample::summarise(options_of(problem, slot), segment, x, problem.summaries);
}

DEVICE void run_choose(const StepProblem& problem) {
  const int row = blockIdx.x, slot = problem.requests.slot_of(row);
  const bool generates = problem.generates(slot);
  ptx::wait_for_previous_kernel();
  // A vote, so that the block stays together even if a repeated slot is being updated by another.
  if (!__syncthreads_and(generates)) {
    if (threadIdx.x > 0) return;
    problem.out.set(row, problem.pad_token);
    if (problem.is_running(slot)) problem.finished.set(slot, ATTNGEN_FINISHED_LENGTH);
    return;
  }
  const int place = lesser(problem.requests.length(slot), problem.requests.capacity - 1);
  Logits processed = problem.processed;
  processed.format = sample::Format::fp32, processed.aligned = true;  // constants, to drop the other loaders
  const sample::Choice choice = sample::choose(processed, row, problem.summaries, options_of(problem, slot));
  if (sample::warp() > 0) return;
  const bool valid = choice.token != sample::kNoToken;
  const int finished = valid ? append(problem, slot, place, choice) : ATTNGEN_FINISHED_INVALID_LOGITS;
  if (threadIdx.x > 0) return;
  problem.out.set(row, valid ? choice.token : problem.pad_token);
  problem.finished.set(slot, finished);
}

}  // namespace attngen::decoder
