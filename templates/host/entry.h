// The two C entry points of an operation, made from its three steps:
//   Problem check(const Arguments&);    with the generated struct of its arguments, which have passed
//   Plan plan(const Problem&, const Target&);
//   void run(const Problem&, const Call&);
#pragma once

#include <algorithm>

#include "host/bad_values.h"
#include "host/call.h"
#include "host/cuda/context.h"
#include "host/error.h"
#include "host/table/gate.h"
#include "host/tensor.h"

namespace attngen {
namespace entry {

// Copies a struct that starts with its size. Fields that an older caller lacks are zero; fields of a newer
// caller that this library lacks must be.
void copy_versioned(const char* name, const void* given, void* known, size_t known_size);

template <class Struct>
Struct read(const char* name, const Struct* given) {
  Struct known;
  copy_versioned(name, given, &known, sizeof(known));
  return known;
}

attngen_call read_call(const attngen_call* given);
Target target_of(const attngen_call& call);
Call call_of(const attngen_call& call);
void write(const Plan& plan, attngen_plan* answer);

// Fewer multiprocessors, or no clusters, may call for more workspace than the largest card does.
template <class Problem>
size_t workspace_for_any_card(const Problem& problem, Plan (*plan)(const Problem&, const Target&),
                              Target target) {
  size_t most = 0;
  for (; target.multiprocessors > 0; --target.multiprocessors) {
    for (const int limit : {1, kLargestCluster}) {
      target.cluster_limit = limit;
      most = std::max(most, plan(problem, target).workspace_bytes);
    }
  }
  return most;
}

template <class Params, class Arguments, class Problem>
Problem checked(Problem (*check)(const Arguments&), const Params* given, bool needs_memory) {
  const Params params = read("params", given);
  const Arguments arguments(params, TensorReader(needs_memory));
  Problem problem = check(arguments);
  arguments.require_limits();
  return problem;
}

}  // namespace entry

template <class Params, class Arguments, class Problem>
attngen_status run_entry(uint32_t operation, const Params* params, const attngen_call* given_call,
                         Problem (*check)(const Arguments&),
                         void (*run)(const Problem&, const Call&)) noexcept try {
  const Problem problem = entry::checked(check, params, /*needs_memory=*/true);
  const attngen_call asked = entry::read_call(given_call);
  Call call = entry::call_of(asked);
  if (!asked.defers_bad_values) bad_values::deliver();
  const CurrentContext current(*call.context);
  call.alarm = {call.context->mailbox(), operation};
  run(problem, call);
  return ATTNGEN_OK;
} catch (...) {
  return record_current_exception();
}

template <class Params, class Arguments, class Problem>
attngen_status plan_entry(const Params* params, const attngen_call* given_call, attngen_plan* answer,
                          Problem (*check)(const Arguments&),
                          Plan (*plan)(const Problem&, const Target&)) noexcept try {
  const Problem problem = entry::checked(check, params, /*needs_memory=*/false);
  gate::take_reason();  // of an earlier call
  const attngen_call asked = entry::read_call(given_call);
  const Target target = entry::target_of(asked);
  Plan planned = plan(problem, target);
  if (asked.sm) planned.workspace_bytes = entry::workspace_for_any_card(problem, plan, target);
  entry::write(planned, answer);
  return ATTNGEN_OK;
} catch (...) {
  return record_current_exception();
}

}  // namespace attngen

// Defines attngen_<name> and attngen_<name>_plan. The steps are named from within namespace attngen.
#define ATTNGEN_ENTRIES(name, check, plan, run)                                                         \
  attngen_status attngen_##name(const attngen_##name##_params* params, const attngen_call* call) {      \
    static const uint32_t operation = attngen::bad_values::enrol(#name);                                \
    return attngen::run_entry(operation, params, call, attngen::check, attngen::run);                   \
  }                                                                                                     \
  attngen_status attngen_##name##_plan(const attngen_##name##_params* params, const attngen_call* call, \
                                       attngen_plan* answer) {                                          \
    return attngen::plan_entry(params, call, answer, attngen::check, attngen::plan);                    \
  }
