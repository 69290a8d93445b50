#include "host/driver.h"

#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "host/device.h"
#include "host/error.h"
#include "host/libcuda.h"

namespace attngen::driver {
namespace {

// Loading code enqueues nothing, so it is safe during a graph capture, which must be told so.
class RelaxedCapture {
 public:
  RelaxedCapture() { libcuda().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { libcuda().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// One kernel's cubin, loaded at first use, with the entry points that are ready to launch.
class Cubin {
 public:
  CUfunction entry_point(const Kernel& kernel, const Launch& launch, int device) {
    const std::lock_guard lock(mutex_);
    for (const Ready& ready : ready_)
      if (ready.device == device && ready.shared_bytes >= launch.shared_bytes &&
          std::strcmp(ready.suffix, launch.entry_suffix) == 0)
        return ready.handle;
    ready_.push_back({launch.entry_suffix, device, launch.shared_bytes, load(kernel, launch, device)});
    return ready_.back().handle;
  }

 private:
  struct Ready {
    const char* suffix;
    int device, shared_bytes;
    CUfunction handle;
  };

  CUfunction load(const Kernel& kernel, const Launch& launch, int device) {
    const Libcuda& cuda = libcuda();
    const RelaxedCapture relaxed;
    const std::string name = std::string(kernel.name) + launch.entry_suffix;
    if (!library_) {
      CUlibrary library;
      cuda.check(cuda.cuLibraryLoadData(&library, kernel.cubin, nullptr, nullptr, 0, nullptr, nullptr, 0),
                 "load", kernel.name);
      library_ = library;
    }
    CUkernel handle;
    cuda.check(cuda.cuLibraryGetKernel(&handle, library_, name.c_str()), "find", name.c_str());
    CUfunction function;  // The kernel in this device's context, which is quicker to launch.
    cuda.check(cuda.cuKernelGetFunction(&function, handle), "load", name.c_str());
    cuda.check(cuda.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes,
                                         handle, card_of(device).handle),
               "reserve shared memory for", name.c_str());
    return function;
  }

  std::mutex mutex_;
  CUlibrary library_ = nullptr;
  std::vector<Ready> ready_;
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

}  // namespace

void launch(const Kernel& kernel, const Launch& launch, const void* params, const Call& call) {
  if (launch.blocks == 0) return;
  const CUfunction entry_point = cubin_of(kernel).entry_point(kernel, launch, call.device);

  CUlaunchAttribute attributes[2]{};
  CUlaunchConfig config{};
  config.gridDimX = launch.blocks;
  config.blockDimX = launch.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch.shared_bytes;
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

void zero_words(void* words, size_t count, const Call& call) {
  if (count == 0) return;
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
