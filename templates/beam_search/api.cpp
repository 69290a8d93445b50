// Launches the beam search operations.
#include <algorithm>

#include "beam_search/checks.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::beam_search {
namespace {

constexpr int kMostReorderBlocks = 32;  // for each request, most of whose positions may be unused

// Points the step into a workspace, and returns the size of that.
size_t place_in(uintptr_t workspace, Step& step) {
  size_t used = 0;
  const auto take = [&](auto*& array, size_t count) {
    array = reinterpret_cast<decltype(+array)>(workspace + used);
    used += count * sizeof(*array);
  };
  const size_t beams = size_t(step.rows) * step.state.width;
  take(step.slice_keys, beams * step.slice_count * step.proposal_count);  // first, being the most aligned
  take(step.slices, beams * step.slice_count);
  take(step.proposals, beams * step.proposal_count);
  take(step.decisions, step.rows);
  return used;
}

Plan plan_for(int rows, const Target& target) {
  const Kernel& kernel = require_kernel(Key{}, target);
  Plan plan;
  if (rows > 0) plan.add(kernel);
  return plan;
}

Plan plan(const Step& given, const Target& target) {
  Step step = given;
  Plan plan = plan_for(step.rows, target);
  plan.workspace_bytes = place_in(0, step);
  return plan;
}

Plan plan(const Gather& gather, const Target& target) { return plan_for(gather.state.slots, target); }
Plan plan(const Trace& trace, const Target& target) { return plan_for(trace.slots, target); }
Plan plan(const WordCollection& lists, const Target& target) { return plan_for(lists.slots, target); }

void launch_entry(const char* suffix, unsigned blocks, const void* problem, const Call& call,
                  int threads = kThreads) {
  driver::launch(require_kernel(Key{}, call.target), {blocks, threads, 0, suffix}, problem, call);
}

void launch(const Step& given, const Call& call) {
  Step step = given;
  call.require_workspace(place_in(uintptr_t(call.workspace), step));
  step.reorder_blocks = std::clamp(ceil_div(step.state.max_length, kReorderThreads), 1, kMostReorderBlocks);
  const unsigned rows = step.rows, beams = rows * step.state.width;
  launch_entry("", beams * step.slice_count, &step, call);
  launch_entry("_propose", beams, &step, call);
  launch_entry("_choose", rows, &step, call);
  launch_entry("_reorder", rows * step.reorder_blocks, &step, call, kReorderThreads);
}

void launch(const Gather& gather, const Call& call) {
  launch_entry("_gather", gather.state.slots * gather.state.width, &gather, call);
}

void launch(const Trace& trace, const Call& call) { launch_entry("_trace", trace.slots, &trace, call); }

void launch(const WordCollection& lists, const Call& call) {
  launch_entry("_collect_words", lists.slots, &lists, call);
}

}  // namespace
}  // namespace attngen::beam_search

using namespace attngen;

attngen_status attngen_beam_step(const attngen_beam_step_params* params, const attngen_call* call) {
  return run_entry(params, call, beam_search::check_step, beam_search::launch);
}

attngen_status attngen_beam_step_plan(const attngen_beam_step_params* params, const attngen_call* call,
                                      attngen_plan* plan) {
  return plan_entry(params, call, plan, beam_search::check_step, beam_search::plan);
}

attngen_status attngen_gather_beams(const attngen_gather_beams_params* params, const attngen_call* call) {
  return run_entry(params, call, beam_search::check_gather, beam_search::launch);
}

attngen_status attngen_gather_beams_plan(const attngen_gather_beams_params* params, const attngen_call* call,
                                         attngen_plan* plan) {
  return plan_entry(params, call, plan, beam_search::check_gather, beam_search::plan);
}

attngen_status attngen_trace_beams(const attngen_trace_beams_params* params, const attngen_call* call) {
  return run_entry(params, call, beam_search::check_trace, beam_search::launch);
}

attngen_status attngen_trace_beams_plan(const attngen_trace_beams_params* params, const attngen_call* call,
                                        attngen_plan* plan) {
  return plan_entry(params, call, plan, beam_search::check_trace, beam_search::plan);
}

attngen_status attngen_collect_words(const attngen_collect_words_params* params, const attngen_call* call) {
  return run_entry(params, call, beam_search::check_words, beam_search::launch);
}

attngen_status attngen_collect_words_plan(const attngen_collect_words_params* params,
                                          const attngen_call* call, attngen_plan* plan) {
  return plan_entry(params, call, plan, beam_search::check_words, beam_search::plan);
}
