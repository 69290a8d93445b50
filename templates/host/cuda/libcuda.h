// The functions of libcuda.so.1 that the library calls.
#pragma once

#include <cuda.h>

// cuda.h renames some of these to their versioned symbols, such as cuCtxPushCurrent_v2.
#define ATTNGEN_CUDA_FUNCTIONS(X)       \
  X(cuInit)                             \
  X(cuGetErrorString)                   \
  X(cuDeviceGetCount)                   \
  X(cuDeviceGet)                        \
  X(cuDeviceGetName)                    \
  X(cuDeviceGetAttribute)               \
  X(cuDevicePrimaryCtxRetain)           \
  X(cuStreamGetCtx)                     \
  X(cuCtxGetId)                         \
  X(cuCtxGetDevice)                     \
  X(cuCtxGetDevResource)                \
  X(cuCtxGetCurrent)                    \
  X(cuCtxPushCurrent)                   \
  X(cuCtxPopCurrent)                    \
  X(cuThreadExchangeStreamCaptureMode)  \
  X(cuLibraryLoadData)                  \
  X(cuLibraryGetKernel)                 \
  X(cuKernelGetFunction)                \
  X(cuKernelSetAttribute)               \
  X(cuOccupancyMaxPotentialClusterSize) \
  X(cuMemHostRegister)                  \
  X(cuMemHostGetDevicePointer)          \
  X(cuLaunchKernelEx)                   \
  X(cuMemsetD32Async)                   \
  X(cuTensorMapEncodeTiled)

namespace attngen {

struct Libcuda {
#define ATTNGEN_DECLARE(function) decltype(&::function) function;
  ATTNGEN_CUDA_FUNCTIONS(ATTNGEN_DECLARE)
#undef ATTNGEN_DECLARE

  // Throws "cannot <action> <subject>: <the driver's reason>" unless the result is success.
  void check(CUresult result, const char* action, const char* subject = "") const;
};

// Opens and initialises the driver at first use.
const Libcuda& libcuda();

}  // namespace attngen
