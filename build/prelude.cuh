// Stands in for the cuda_runtime.h that nvcc puts ahead of every kernel. A cubin has no use for the runtime's
// host functions and types, for textures, for glibc's extensions or for libstdc++'s Bessel functions, and
// parsing them takes time.
#define _GLIBCXX_BITS_SPECFUN_H

// Other releases may divide their headers otherwise, so they get all of them.
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0
#if !__has_include(<__config>)  // libc++ does not do without them
#undef _GNU_SOURCE
#endif
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#define __CUDA_RUNTIME_API_H__
#define __CUDA_DEVICE_RUNTIME_API_H__
#define __DRIVER_TYPES_H__
#define __SURFACE_INDIRECT_FUNCTIONS_H__
#define __SURFACE_TYPES_H__
#define __TEXTURE_INDIRECT_FUNCTIONS_H__
#define __TEXTURE_TYPES_H__

// All that the headers below need of driver_types.h.
#include <limits.h>
#include <stddef.h>
enum cudaError_t {};
using cudaKernel_t = struct CUkern_st*;
using cudaStream_t = struct CUstream_st*;

// clang-format off
#include <crt/host_config.h>
#include <builtin_types.h>
#include <vector_functions.h>
#include <crt/common_functions.h>
#include <crt/device_functions.h>
#include <device_launch_parameters.h>
// clang-format on

#include <type_traits>
#else
#undef __CUDA_RUNTIME_H__
#include <cuda_runtime.h>
#endif
