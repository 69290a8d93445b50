// Launches the beam search operations.
#include <algorithm>

#include "generated/keys.h"
#include "generation/beam_search/checks.h"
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

Plan plan_for(int rows, const Target& target, size_t workspace_bytes = 0) {
  return single_launch(require_kernel(Key{}, target), rows > 0, workspace_bytes);
}

Plan plan(const Step& given, const Target& target) {
  Step step = given;
  return plan_for(given.rows, target, place_in(0, step));
}

Plan plan(const Gather& gather, const Target& target) { return plan_for(gather.state.slots, target); }
Plan plan(const Trace& trace, const Target& target) { return plan_for(trace.slots, target); }
Plan plan(const WordCollection& lists, const Target& target) { return plan_for(lists.slots, target); }

template <class Problem>
void launch_entry(const char* suffix, unsigned blocks, const Problem& problem, const Call& call,
                  int threads = kThreads) {
  driver::launch(require_kernel(Key{}, call.target), {blocks, threads, 0, suffix}, &problem, call);
}

template <class Problem>
Problem with_alarm(Problem problem, const Call& call) {
  problem.alarm = call.alarm;
  return problem;
}

void launch(const Step& given, const Call& call) {
  Step step = with_alarm(given, call);
  call.require_workspace(place_in(uintptr_t(call.workspace), step));
  step.reorder_blocks = std::clamp(ceil_div(step.state.max_length, kReorderThreads), 1, kMostReorderBlocks);
  const unsigned rows = step.rows, beams = rows * step.state.width;
  launch_entry("", beams * step.slice_count, step, call);
  launch_entry("_propose", beams + rows, step, call);
  launch_entry("_choose", rows, step, call);
  launch_entry("_reorder", rows * step.reorder_blocks, step, call, kReorderThreads);
}

void launch(const Gather& gather, const Call& call) {
  launch_entry("_gather", gather.state.slots * gather.state.width, with_alarm(gather, call), call);
}

void launch(const Trace& trace, const Call& call) {
  launch_entry("_trace", trace.slots, with_alarm(trace, call), call);
}

void launch(const WordCollection& lists, const Call& call) {
  launch_entry("_collect_words", lists.slots, with_alarm(lists, call), call);
}

}  // namespace
}  // namespace attngen::beam_search

ATTNGEN_ENTRIES(beam_step, beam_search::check_step, beam_search::plan, beam_search::launch)
ATTNGEN_ENTRIES(gather_beams, beam_search::check_gather, beam_search::plan, beam_search::launch)
ATTNGEN_ENTRIES(trace_beams, beam_search::check_trace, beam_search::plan, beam_search::launch)
ATTNGEN_ENTRIES(collect_words, beam_search::check_words, beam_search::plan, beam_search::launch)
