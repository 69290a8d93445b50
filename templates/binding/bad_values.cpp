// Exports check(), which fails as the next call would, and set_mode(number).
#include <utility>

#include "binding/binding.h"

using namespace attngen::binding;

extern "C" ATTNGEN_API int __tvm_ffi_check(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) try {
  Arguments(values, count).check(attngen_check());
  return 0;
} catch (...) {
  return raise_current_exception();
}

// Returns the mode that it replaces.
extern "C" ATTNGEN_API int __tvm_ffi_set_mode(void*, const TVMFFIAny* values, int32_t count,
                                              TVMFFIAny* result) try {
  const Mode wanted = Mode(Arguments(values, count).integer("mode"));
  result->type_index = kTVMFFIInt;
  result->v_int64 = int(std::exchange(mode, wanted));
  return 0;
} catch (...) {
  return raise_current_exception();
}
