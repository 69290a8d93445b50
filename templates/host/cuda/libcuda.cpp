#include "host/cuda/libcuda.h"

#include <dlfcn.h>

#include "host/error.h"

namespace attngen {
namespace {

template <class Function>
void find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (!function)
    fail(ATTNGEN_CUDA_ERROR, "the NVIDIA driver lacks ", symbol,
         ": install one that supports CUDA 12.4 or later");
}

Libcuda open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    fail(ATTNGEN_CUDA_ERROR, "no NVIDIA driver was found (", dlerror(),
         "); a plan needs none if given an sm");
  Libcuda cuda;
#define ATTNGEN_QUOTE(symbol) #symbol
#define ATTNGEN_FIND(function) find(library, ATTNGEN_QUOTE(function), cuda.function);
  ATTNGEN_CUDA_FUNCTIONS(ATTNGEN_FIND)
  cuda.check(cuda.cuInit(0), "initialise the NVIDIA driver");
  return cuda;
}

}  // namespace

void Libcuda::check(CUresult result, const char* action, const char* subject) const {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  cuGetErrorString(result, &reason);
  fail(ATTNGEN_CUDA_ERROR, "cannot ", action, *subject ? " " : "", subject, ": ", reason ? reason : "unknown",
       " (CUDA error ", int(result), ")");
}

const Libcuda& libcuda() {
  static const Libcuda cuda = open_driver();
  return cuda;
}

}  // namespace attngen
