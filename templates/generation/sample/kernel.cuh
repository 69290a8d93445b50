// The two launches of a sampling call.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "generation/sample/choose.cuh"

namespace attngen::sample {

DEVICE Options options_of(const Problem& p, int row) {
  return Options(p.temperature.at(row), p.top_k.at(row), p.top_p.at(row), p.min_p.at(row), p.seed.at(row),
                 p.offset.at(row), p.log_probs.data, p.logits.vocab);
}

DEVICE Finding inspect(const Problem& p, int row) {
  Finding finding;
  finding.require_within(Demand::temperature, p.temperature.at(row), 0.f);
  inspect_filters(p.top_k.at(row), p.top_p.at(row), p.min_p.at(row), finding);
  return finding;
}

DEVICE void run_summarise(const Problem& problem) {
  ptx::let_next_kernel_start();
  const Segment segment(problem.logits);
  LaneLogits x[kWarpSpans];
  load_spans(problem.logits, segment.row, segment.spans, x);
  summarise(options_of(problem, segment.row), segment, x, problem.summaries);
}

template <bool kOnlyLists>
DEVICE void run_choose(const Problem& problem) {
  const bool is_paired = !kOnlyLists && problem.is_paired;
  const int row = blockIdx.x >> is_paired;
  Options options = options_of(problem, row);
  if (threadIdx.x == 0) options.is_bad = inspect(problem, row).report(problem.alarm, row);
  ptx::wait_for_previous_kernel();
  const Choice choice = choose<kOnlyLists>(problem.logits, row, problem.summaries, options, is_paired);
  if (threadIdx.x == 0 && blockIdx.x == row << is_paired) {
    problem.out.set(row, choice.token);
    problem.log_probs.set(row, choice.log_prob);
  }
}

}  // namespace attngen::sample
