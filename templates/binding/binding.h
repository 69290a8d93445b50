// The apache-tvm-ffi shim over the C interface. It uses tvm-ffi's C ABI, which is stable and quick to
// compile.
//
// For an operation X it exports
//   X(numbers, values..., workspace, backend)    runs; without a workspace, takes one from the caller
//   X_plan(numbers, values..., sm, device, backend)    returns the plan as JSON
// `numbers` says which of the declared arguments each value is. Those that are not given cost no time.
#pragma once

#include <tvm/ffi/c_api.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <list>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "attngen/core.h"

namespace attngen::binding {

// Becomes the Python exception that is registered as `kind`.
struct Failure {
  const char* kind;
  std::string message;
};

// How this thread's calls behave, so that Python can make one call of several.
enum class Mode { whole, defers_bad_values, checks_only };
inline thread_local Mode mode = Mode::whole;

// Reads a call's arguments in order. None gives an absent tensor, or zero.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : next_(values), end_(values + count) {}

  // uint8 is taken as `bytes`. A plan gets descriptions: address, dtype code, bits, lanes, shape, strides.
  attngen_tensor tensor(const char* name, attngen_dtype bytes = ATTNGEN_FP4_E2M1_X2);
  attngen_tensor flags(const char* name);  // bool or uint8
  const char* text(const char* name);      // valid during the call
  TVMFFIShapeCell numbers();
  void skip() { take("a value"); }
  bool flag(const char* name);
  int32_t integer(const char* name) { return optional_integer(name).value_or(0); }
  std::optional<int32_t> optional_integer(const char* name);  // saturates at the limits of int32
  int64_t integer64(const char* name) { return optional_integer64(name).value_or(0); }
  std::optional<int64_t> optional_integer64(const char* name);
  float real(const char* name) { return optional_real(name).value_or(0); }
  std::optional<float> optional_real(const char* name);
  float nonzero_real(const char* name);

  void optional_integer(const char* name, int32_t& is_given, int32_t& value) {
    const std::optional<int32_t> given = optional_integer(name);
    is_given = given.has_value();
    value = given.value_or(0);
  }

  // A list arrives as its length and then its items, which live as long as this object. Lists that share
  // a `count` must be equally long.
  template <class Item>
  const Item* list(const char* name, int32_t& count) {
    const int32_t length = integer(name);
    if (count && count != length) throw Failure{"ValueError", std::string(name) + " has another length"};
    std::vector<Item>& items = std::get<std::list<std::vector<Item>>>(items_).emplace_back(count = length);
    for (Item& item : items) read(name, item);
    return items.data();
  }

  // Fills an array from a list of 32-bit words.
  template <class Array>
  void words(const char* name, Array& array) {
    int32_t count = sizeof(array) / sizeof(int32_t);
    std::memcpy(array, list<int32_t>(name, count), sizeof(array));
  }

  // The trailing arguments of the two exports.
  attngen_call run_call();
  attngen_call plan_call();

  // Throws the library's last error unless the status is ATTNGEN_OK.
  void check(attngen_status status) const;

 private:
  const TVMFFIAny& take(const char* name);
  const DLTensor& on_device(const char* name, const TVMFFIAny& value);
  DLTensor described_or_real(const char* name, const TVMFFIAny& value);
  attngen_tensor view_of(const char* name, const DLTensor& tensor, attngen_dtype bytes);
  void finish() const;
  void read(const char* name, attngen_tensor& item) { item = tensor(name); }
  void read(const char* name, int32_t& item) { item = integer(name); }
  void read(const char* name, float& item) { item = real(name); }

  const TVMFFIAny *next_, *end_;
  const char* first_tensor_ = nullptr;
  int device_ = 0;
  std::tuple<std::list<std::vector<attngen_tensor>>, std::list<std::vector<int32_t>>,
             std::list<std::vector<float>>>
      items_;
  std::list<std::string> texts_;
  std::string foreign_dtype_;  // tells of the first dtype that the C interface has no name for
};

// The struct behind a pointer of the params, which is made at its first use and lasts until the next call.
template <class Struct>
Struct& pointee(const Struct*& pointer) {
  thread_local Struct kept;
  if (!pointer) {
    kept = {};
    kept.size = sizeof(kept);
    pointer = &kept;
  }
  return kept;
}

// Device memory from the caller's allocator, for work on the current stream. As that allocator orders reuse
// by stream, the memory may be given back as soon as the work is enqueued.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }
  void lend(size_t bytes, attngen_call& call);
  // Offers what this thread kept from an earlier call, if it suits the stream and is large enough.
  static bool lend_kept(size_t least_bytes, attngen_call& call);

 private:
  static Scratch* kept_for(const attngen_call& call);
  void release();

  TVMFFIObjectHandle tensor_ = nullptr;
};

void write_json(const attngen_plan& plan, TVMFFIAny* result);

// Inside a catch block: hands the exception to tvm-ffi, and returns the code for that.
int raise_current_exception() noexcept;

template <class Params>
struct Operation {
  void (*read)(Arguments&, Params&);
  attngen_status (*run_entry)(const Params*, const attngen_call*);
  attngen_status (*plan_entry)(const Params*, const attngen_call*, attngen_plan*);
  static inline std::atomic<bool> has_needed_workspace = false;
  static inline std::atomic<size_t> last_planned_bytes = 0;

  int run(Arguments arguments) const noexcept try {
    const Params params = params_of(arguments);
    attngen_call call = arguments.run_call();
    Scratch scratch;
    if (!call.workspace) {
      // A refusal launches nothing, so trying is quicker than asking for the size first. But a refusal is
      // slow, so what would not have served the last planned call is not tried.
      call.needs_planned_workspace = 1;
      if (!has_needed_workspace || Scratch::lend_kept(last_planned_bytes, call)) {
        const attngen_status status = run_entry(&params, &call);
        if (status != ATTNGEN_BAD_ARGUMENT) return arguments.check(status), 0;
      }
      const size_t bytes = plan_of(params, call, arguments).workspace_bytes;
      scratch.lend(bytes, call);
      last_planned_bytes.store(bytes, std::memory_order_relaxed);
      if (call.workspace) has_needed_workspace = true;
    }
    arguments.check(run_entry(&params, &call));
    return 0;
  } catch (...) {
    return raise_current_exception();
  }

  int plan(Arguments arguments, TVMFFIAny* result) const noexcept try {
    const Params params = params_of(arguments);
    const attngen_call call = arguments.plan_call();
    write_json(plan_of(params, call, arguments), result);
    return 0;
  } catch (...) {
    return raise_current_exception();
  }

  Params params_of(Arguments& arguments) const {
    Params params{};
    params.size = sizeof(params);
    read(arguments, params);
    return params;
  }

  attngen_plan plan_of(const Params& params, const attngen_call& call, const Arguments& arguments) const {
    attngen_plan plan{};
    plan.size = sizeof(plan);
    arguments.check(plan_entry(&params, &call, &plan));
    return plan;
  }
};

}  // namespace attngen::binding

// Exports attngen_<name> and attngen_<name>_plan. `read` fills the params from the arguments.
#define ATTNGEN_BIND(name, read)                                                                           \
  static constexpr attngen::binding::Operation<attngen_##name##_params> name##_operation{                  \
      read, attngen_##name, attngen_##name##_plan};                                                        \
  extern "C" ATTNGEN_API int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) { \
    return name##_operation.run({values, count});                                                          \
  }                                                                                                        \
  extern "C" ATTNGEN_API int __tvm_ffi_##name##_plan(void*, const TVMFFIAny* values, int32_t count,        \
                                                     TVMFFIAny* result) {                                  \
    return name##_operation.plan({values, count}, result);                                                 \
  }
