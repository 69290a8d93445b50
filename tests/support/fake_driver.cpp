// A libcuda.so.1 for two imaginary H100s. It runs nothing: it refuses what the real driver's documentation
// forbids, and logs launches. It also wraps torch's DLPack exchange, so that CPU tensors pass for CUDA ones.
#include <cuda.h>
#include <dlpack/dlpack.h>
#include <cstdio>

#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kDevices = 2, kMostSharedBytes = 227 * 1024;

struct Entry {
  std::string name;
  int shared_bytes[kDevices] = {};
};

int primary_contexts[kDevices];
unsigned resets = 0, multiprocessors = 132, largest_cluster = 8;
void* mailbox = nullptr;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::mutex mutex;
std::map<std::string, Entry> entries;
std::string log_text;

DLPackExchangeAPI torch_api, wrapped_api;
std::map<void*, int> device_by_address;

int current_device() {
  return context_stack.empty() ? -1 : int(reinterpret_cast<int*>(context_stack.back()) - primary_contexts);
}

CUresult valid_if(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

bool has_whole_clusters(const CUlaunchConfig& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) continue;
    const unsigned blocks = config.attrs[i].value.clusterDim.x;
    if (blocks - 1 >= largest_cluster || config.gridDimX % blocks) return false;
  }
  return true;
}

CUresult log(const std::string& line) {
  const std::lock_guard lock(mutex);
  if (log_text.size() < 1 << 16) log_text += line + '\n';
  return CUDA_SUCCESS;
}

int relabel(DLTensor& tensor) {
  const auto placed = device_by_address.find(tensor.data);
  const int device = placed == device_by_address.end() ? 0 : placed->second;
  if (device >= 0) tensor.device = {kDLCUDA, device};
  return 0;
}

int export_as_cuda(void* object, DLManagedTensorVersioned** out) {
  return torch_api.managed_tensor_from_py_object_no_sync(object, out) ? -1 : relabel((*out)->dl_tensor);
}

int lend_as_cuda(void* object, DLTensor* out) {
  return torch_api.dltensor_from_py_object_no_sync(object, out) ? -1 : relabel(*out);
}

int allocate_on_cpu(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                    void (*set_error)(void*, const char*, const char*)) {
  log("allocate " + std::to_string(prototype->shape[0]));
  DLTensor on_cpu = *prototype;
  on_cpu.device = {kDLCPU, 0};
  return torch_api.managed_tensor_allocator(&on_cpu, out, context, set_error);
}

bool uses_default_stream = false;

int stream_of(DLDeviceType, int32_t device, void** stream) {
  *stream = uses_default_stream ? nullptr : reinterpret_cast<void*>(intptr_t{100} + device);
  return 0;
}

}  // namespace

extern "C" {

DLPackExchangeAPI* fake_wrap_exchange(const DLPackExchangeAPI* api) {
  wrapped_api = torch_api = *api;
  wrapped_api.managed_tensor_from_py_object_no_sync = export_as_cuda;
  wrapped_api.dltensor_from_py_object_no_sync = lend_as_cuda;
  wrapped_api.managed_tensor_allocator = allocate_on_cpu;
  wrapped_api.current_work_stream = stream_of;
  return &wrapped_api;
}

void fake_place(void* address, int device) { device_by_address[address] = device; }
void fake_use_default_stream(bool wanted) { uses_default_stream = wanted; }
void fake_forget_places() { device_by_address.clear(); }
void* fake_latest_mailbox() { return mailbox; }

// The contexts start anew, with this much of a card.
void fake_reset(unsigned their_multiprocessors, unsigned their_largest_cluster) {
  ++resets;
  multiprocessors = their_multiprocessors;
  largest_cluster = their_largest_cluster;
}

int fake_current_device() { return current_device(); }

const char* fake_take_log() {
  static std::string taken;
  taken = std::move(log_text);
  log_text.clear();
  return taken.c_str();
}

CUresult cuInit(unsigned flags) { return valid_if(flags == 0); }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = kDevices, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::snprintf(name, size, "Fake H100"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT   ? 132
                                                                     : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = reinterpret_cast<CUcontext>(primary_contexts + device), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = context_stack.empty() ? nullptr : context_stack.back(), CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return cuDevicePrimaryCtxRetain(context, intptr_t(stream) % 100);
}

CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return *id = resets, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return valid_if((*device = current_device()) >= 0); }

CUresult cuCtxGetDevResource(CUcontext, CUdevResource* resource, CUdevResourceType type) {
  return resource->sm.smCount = multiprocessors, valid_if(type == CU_DEV_RESOURCE_TYPE_SM);
}

CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  return *size = largest_cluster, valid_if(current_device() >= 0);
}

CUresult cuMemHostRegister(void* memory, size_t, unsigned) {
  mailbox = memory;
  return valid_if(current_device() >= 0 && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return *address = CUdeviceptr(memory), CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return context_stack.pop_back(), CUDA_SUCCESS; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  *library = static_cast<CUlibrary>(const_cast<void*>(code));
  log("load");
  return valid_if(code && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary, const char* name) {
  const std::lock_guard lock(mutex);
  entries[name].name = name;
  return *kernel = reinterpret_cast<CUkernel>(&entries[name]), CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return valid_if(current_device() >= 0);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  reinterpret_cast<Entry*>(kernel)->shared_bytes[device] = value;
  return valid_if(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= kMostSharedBytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  const Entry& entry = *reinterpret_cast<Entry*>(function);
  const int device = current_device();
  log("launch " + entry.name + ' ' + std::to_string(device) + ' ' +
      std::to_string(intptr_t(config->hStream)));
  return valid_if(device >= 0 && arguments[0] && int(config->sharedMemBytes) <= entry.shared_bytes[device] &&
                  int(config->gridDimX) > 0 && config->blockDimX - 1 < 1024 && has_whole_clusters(*config) &&
                  capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult cuMemsetD32Async(CUdeviceptr words, unsigned value, size_t count, CUstream) {
  std::fill_n(reinterpret_cast<unsigned*>(words), count, value);
  return valid_if(current_device() >= 0);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool valid = uintptr_t(map) % 64 == 0 && uintptr_t(base) % 16 == 0 && rank - 1 < 5;
  valid &= box[0] % 8 == 0 && box[0] <= 64;
  std::string line = "map " + std::to_string(uintptr_t(base));
  for (unsigned axis = 0; axis < rank; ++axis) {
    line += ' ' + std::to_string(sizes[axis]) + ' ' + std::to_string(axis ? strides[axis - 1] : 0);
    valid &= sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256;
    if (axis) valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40;
  }
  log(line);
  return valid_if(valid);
}

}  // extern "C"
