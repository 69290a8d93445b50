#include "attngen.h"
#include "generated/keys.h"
#include "toy/factor.h"

using namespace attngen;

extern "C" {

ATTNGEN_API int attngen_toy_kernel_count() { return kKernelCount; }

ATTNGEN_API int attngen_toy_factor() { return kFactor; }

ATTNGEN_API const Kernel* attngen_toy_kernel(int is_bf16, int width, int negate, int sm) {
  const toy::Key key{is_bf16 ? Dtype::bf16 : Dtype::fp16, width, negate != 0};
  return toy::find_kernel(key, Target{sm, 0, Backend::any});
}

ATTNGEN_API const char* attngen_toy_name(const Kernel* kernel) { return kernel ? kernel->name : nullptr; }

ATTNGEN_API const void* attngen_toy_cubin(const Kernel* kernel) { return kernel->cubin; }
}
