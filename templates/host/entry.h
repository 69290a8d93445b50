// The two C entry points of an operation, made from its three steps:
//   Problem check(const Params&, const TensorReader&);
//   Plan plan(const Problem&, const Target&);
//   void run(const Problem&, const Call&);
#pragma once

#include "host/call.h"
#include "host/device.h"
#include "host/error.h"
#include "host/table_gate.h"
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

Target target_of(const attngen_call& call);
Call call_of(const attngen_call& call);
void write(const Plan& plan, attngen_plan* answer);

}  // namespace entry

template <class Params, class Problem>
attngen_status run_entry(const Params* params, const attngen_call* given_call,
                         Problem (*check)(const Params&, const TensorReader&),
                         void (*run)(const Problem&, const Call&)) noexcept try {
  const Problem problem = check(entry::read("params", params), TensorReader(/*needs_memory=*/true));
  const Call call = entry::call_of(entry::read("call", given_call));
  const CurrentDevice current(call.device);
  run(problem, call);
  return ATTNGEN_OK;
} catch (...) {
  return record_current_exception();
}

template <class Params, class Problem>
attngen_status plan_entry(const Params* params, const attngen_call* call, attngen_plan* answer,
                          Problem (*check)(const Params&, const TensorReader&),
                          Plan (*plan)(const Problem&, const Target&)) noexcept try {
  const Problem problem = check(entry::read("params", params), TensorReader(/*needs_memory=*/false));
  gate::take_reason();  // of an earlier call
  entry::write(plan(problem, entry::target_of(entry::read("call", call))), answer);
  return ATTNGEN_OK;
} catch (...) {
  return record_current_exception();
}

}  // namespace attngen

// Defines attngen_<name> and attngen_<name>_plan. The steps are named from within namespace attngen.
#define ATTNGEN_ENTRIES(name, check, plan, run)                                                         \
  attngen_status attngen_##name(const attngen_##name##_params* params, const attngen_call* call) {      \
    return attngen::run_entry(params, call, attngen::check, attngen::run);                              \
  }                                                                                                     \
  attngen_status attngen_##name##_plan(const attngen_##name##_params* params, const attngen_call* call, \
                                       attngen_plan* answer) {                                          \
    return attngen::plan_entry(params, call, answer, attngen::check, attngen::plan);                    \
  }
