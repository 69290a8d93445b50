#include <tvm/ffi/c_api.h>

#include "attngen.h"

extern "C" int attngen_toy_kernel_count();

extern "C" ATTNGEN_API int __tvm_ffi_kernel_count(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = attngen_toy_kernel_count();
  return 0;
}
