// The launches of a decoder: one that only processes logits, and the two of a whole step.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "generation/decoder/inspect.h"
#include "generation/decoder/process.cuh"
#include "generation/decoder/update.cuh"

namespace attngen::decoder {

DEVICE sample::Options options_of(const StepProblem& p, int slot) {
  const float temperature = p.requests.temperature.at(slot) > 0;  // the logits are divided by now
  const float top_p = p.current_top_p.data ? p.current_top_p.at(slot) : p.top_p.at(slot);
  return sample::Options(temperature, p.top_k.at(slot), top_p, p.min_p.at(slot), p.seed.at(slot),
                         p.requests.generated(slot), p.log_probs || p.cum_log_probs.data, p.logits.vocab);
}

// A request that had finished is not in use. Other blocks of the row may have marked this one as bad already.
DEVICE bool report_processing(const ProcessProblem& p, int row, int slot) {
  const Requests& requests = p.requests;
  if (slot == kNoSlot) {
    Finding finding;
    finding.require(requests.slots.at(row) == kNoSlot, Demand::request_slots, requests.slots.at(row));
    return threadIdx.x == 0 && finding.report(p.alarm, row);
  }
  const Finding finding = inspect_processing(p, slot, {int(threadIdx.x), kStreamThreads});
  if (!finding || p.finished.at(slot) & ~ATTNGEN_FINISHED_BAD_VALUE) return false;
  p.finished.set(slot, ATTNGEN_FINISHED_BAD_VALUE);
  return finding.report(p.alarm, slot / requests.rows_per_setting);
}

DEVICE void run_process(const ProcessProblem& problem) {
  const Segment segment(problem.logits);
  const int slot = problem.requests.slot_of(segment.row);
  LaneLogits x[kWarpSpans];
  if (slot != kNoSlot) process(problem, segment, slot, x);
  if (!__syncthreads_or(report_processing(problem, segment.row, slot))) return;
  UNROLL
  for (const int span : segment.spans)
    store_lane(problem.processed, segment.row, sample::first_token(span), {NAN, NAN, NAN, NAN});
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

DEVICE bool report_step(const StepProblem& p, int row, int slot) {
  const Stripe stripe{int(threadIdx.x), sample::kChoiceThreads};
  const auto slot_at = [&](int i) { return p.requests.slots.at(i); };
  if (p.requests.slots.data &&
      inspect_slot(slot_at, row, p.rows, p.requests.slot_count, stripe).report(p.alarm, row))
    return true;
  return p.is_running(slot) && inspect_step(p, slot, stripe).report(p.alarm, slot);
}

DEVICE void give_no_token(const StepProblem& p, int row, int slot, bool is_bad) {
  const bool was_bad = slot != kNoSlot && p.finished.at(slot) & ATTNGEN_FINISHED_BAD_VALUE;
  p.out.set(row, is_bad || was_bad ? sample::kNoToken : p.pad_token);
  if (p.is_running(slot)) p.finished.set(slot, is_bad ? ATTNGEN_FINISHED_BAD_VALUE : ATTNGEN_FINISHED_LENGTH);
}

DEVICE void run_choose(const StepProblem& problem) {
  const int row = blockIdx.x, slot = problem.requests.slot_of(row);
  const bool generates = problem.generates(slot), found_bad_value = report_step(problem, row, slot);
  ptx::wait_for_previous_kernel();
  if (!__syncthreads_and(generates && !found_bad_value)) {
    const bool is_bad = __syncthreads_or(found_bad_value);
    if (threadIdx.x == 0) give_no_token(problem, row, slot, is_bad);
    return;
  }
  Logits processed = problem.processed;
  processed.format = sample::Format::fp32, processed.aligned = true;  // constants, to drop the other loaders
  const sample::Choice choice = sample::choose(processed, row, problem.summaries, options_of(problem, slot));
  if (sample::warp() > 0) return;
  const bool valid = choice.token != sample::kNoToken;
  const int finished = valid ? append(problem, slot, choice) : ATTNGEN_FINISHED_INVALID_LOGITS;
  if (threadIdx.x > 0) return;
  problem.out.set(row, valid ? choice.token : problem.pad_token);
  problem.finished.set(slot, finished);
}

}  // namespace attngen::decoder
