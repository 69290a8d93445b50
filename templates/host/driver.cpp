#include "host/driver.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "host/cuda/context.h"
#include "host/cuda/libcuda.h"
#include "host/error.h"

namespace attngen::driver {
namespace {

// One kernel's cubin, loaded at first use, with the entry points that are ready to launch.
class Cubin {
 public:
  CUfunction entry_point(const Kernel& kernel, const Launch& launch, const Context& context) {
    const std::lock_guard lock(mutex_);
    int shared_bytes = launch.shared_bytes;  // the limit is the device's, so it must not fall
    for (const Entry& entry : entries_) {
      if (std::strcmp(entry.suffix, launch.entry_suffix) != 0) continue;
      if (entry.context == &context && entry.shared_bytes >= launch.shared_bytes) return entry.handle;
      if (entry.context->device() == context.device())
        shared_bytes = std::max(shared_bytes, entry.shared_bytes);
    }
    entries_.push_back({launch.entry_suffix, &context, shared_bytes,
                        load(kernel, launch.entry_suffix, shared_bytes, context.device())});
    return entries_.back().handle;
  }

 private:
  struct Entry {
    const char* suffix;
    const Context* context;
    int shared_bytes;
    CUfunction handle;
  };

  CUfunction load(const Kernel& kernel, const char* suffix, int shared_bytes, int device) {
    const Libcuda& cuda = libcuda();
    const RelaxedCapture relaxed;
    const std::string name = std::string(kernel.name) + suffix;
    if (!library_) {
      CUlibrary library;
      cuda.check(cuda.cuLibraryLoadData(&library, kernel.cubin, nullptr, nullptr, 0, nullptr, nullptr, 0),
                 "load", kernel.name);
      library_ = library;
    }
    CUkernel handle;
    cuda.check(cuda.cuLibraryGetKernel(&handle, library_, name.c_str()), "find", name.c_str());
    CUfunction function;  // The kernel in the current context, which is quicker to launch.
    cuda.check(cuda.cuKernelGetFunction(&function, handle), "load", name.c_str());
    cuda.check(cuda.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes,
                                         handle, card_of(device).handle),
               "reserve shared memory for", name.c_str());
    return function;
  }

  std::mutex mutex_;
  CUlibrary library_ = nullptr;
  std::vector<Entry> entries_;
};

Cubin& cubin_of(const Kernel& kernel) {
  static Cubin* const cubins = new Cubin[kKernelCount];  // outlives exit handlers
  return cubins[kernel.index];
}

CUtensorMapDataType element_type(int bytes) {
  return bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
         : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                      : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle(int bytes) {
  return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
         : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                       : CU_TENSOR_MAP_SWIZZLE_NONE;
}

CUlaunchConfig config_of(const Launch& launch) {
  CUlaunchConfig config{};
  config.gridDimX = launch.blocks;
  config.blockDimX = launch.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch.shared_bytes;
  return config;
}

}  // namespace

void launch(const Kernel& kernel, const Launch& launch, const void* params, const Call& call) {
  if (launch.blocks == 0 || call.checks_only) return;
  const CUfunction entry_point = cubin_of(kernel).entry_point(kernel, launch, *call.context);

  CUlaunchAttribute attributes[2]{};
  CUlaunchConfig config = config_of(launch);
  config.hStream = static_cast<CUstream>(call.stream);
  config.attrs = attributes;
  if (launch.overlaps_previous && call.target.sm >= 90) {
    CUlaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {launch.cluster_blocks, 1, 1};
  }

  void* arguments[] = {const_cast<void*>(params)};
  const Libcuda& cuda = libcuda();
  cuda.check(cuda.cuLaunchKernelEx(&config, entry_point, arguments, nullptr), "launch", kernel.name);
}

int largest_cluster(const Kernel& kernel, const Launch& launch, const Target& target) {
  if (kernel.sm < 90) return 1;
  if (!target.partition) return target.cluster_limit;
  const CurrentContext current(*target.partition);
  CUlaunchConfig config = config_of(launch);
  config.gridDimX = kLargestCluster;
  int blocks;
  const Libcuda& cuda = libcuda();
  cuda.check(cuda.cuOccupancyMaxPotentialClusterSize(
                 &blocks, cubin_of(kernel).entry_point(kernel, launch, *target.partition), &config),
             "size the clusters of", kernel.name);
  return std::clamp(blocks, 1, kLargestCluster);
}

void zero_words(void* words, size_t count, const Call& call) {
  if (count == 0 || call.checks_only) return;
  const Libcuda& cuda = libcuda();
  cuda.check(cuda.cuMemsetD32Async(CUdeviceptr(words), 0, count, static_cast<CUstream>(call.stream)),
             "clear the workspace");
}

TensorMap tensor_map(const TensorMapShape& shape) {
  constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
  const Libcuda& cuda = libcuda();
  CUtensorMap encoded;
  cuda.check(
      cuda.cuTensorMapEncodeTiled(&encoded, element_type(shape.element_bytes), shape.rank,
                                  const_cast<void*>(shape.base), shape.sizes, shape.byte_strides, shape.box,
                                  kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(shape.swizzle_bytes),
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a tensor to the copy engine");
  TensorMap map;
  static_assert(sizeof map == sizeof encoded);
  std::memcpy(&map, &encoded, sizeof map);
  return map;
}

}  // namespace attngen::driver
