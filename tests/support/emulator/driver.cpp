// The calls of libcuda that differ from fake_driver.cpp's. That still checks their arguments.
#include <cuda.h>
#include <dlfcn.h>
#include <dlpack/dlpack.h>

#include <cstring>
#include <map>
#include <mutex>

#include "card/copies.h"
#include "card/memory.h"
#include "card/settings.h"

#define IN_FAKE_DRIVER(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

extern "C" void fake_reset(unsigned multiprocessors, unsigned largest_cluster);

namespace emulator {
namespace {

void (*provide_entry_point)(const char* name);
thread_local Module* provided;
thread_local std::string refusal;
std::map<const void*, Launch> entry_points;
std::mutex card_mutex;
DLPackExchangeAPI fake_exchange, exchange;

CUresult refuse(const std::string& reason) { return refusal = reason, CUDA_ERROR_LAUNCH_FAILED; }

size_t allow_tensor(const void* owner, const DLTensor& tensor, Tenure tenure) {
  int64_t elements = 1, dense_stride = 1;
  for (int axis = tensor.ndim; axis--; dense_stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] == 0) return 0;
    elements += (tensor.shape[axis] - 1) * (tensor.strides ? tensor.strides[axis] : dense_stride);
  }
  const size_t bytes = elements * ((tensor.dtype.bits * tensor.dtype.lanes + 7) / 8);
  allow_global(owner, uintptr_t(tensor.data) + tensor.byte_offset, bytes, tenure);
  return bytes;
}

// Kernels may touch the tensor until its deleter runs.
size_t allow_until_deleted(DLManagedTensorVersioned*& tensor) {
  auto* wrapper = new DLManagedTensorVersioned(*tensor);
  wrapper->manager_ctx = tensor;
  wrapper->deleter = [](DLManagedTensorVersioned* self) {
    auto* wrapped = static_cast<DLManagedTensorVersioned*>(self->manager_ctx);
    forbid_global(self);
    delete self;
    if (wrapped->deleter) wrapped->deleter(wrapped);
  };
  tensor = wrapper;
  return allow_tensor(wrapper, wrapper->dl_tensor, Tenure::owned);
}

// In the module that was loaded last. Its `threads` are the most that it takes.
Launch find_entry_point(const std::string& name) {
  Launch entry{};
  const auto* bounds = static_cast<const long*>(dlsym(provided->handle, (name + "_bounds").c_str()));
  if (!bounds) return entry;
  entry.module = provided;
  entry.entry_point = reinterpret_cast<void (*)(const void*)>(dlsym(provided->handle, name.c_str()));
  entry.threads = bounds[0];
  entry.registers = std::min(65536 / (bounds[0] * std::max(bounds[1], 1l)) / 8 * 8, 256l);
  return entry;
}

CUresult run(const Launch& entry, unsigned blocks, unsigned threads, unsigned shared_bytes,
             const void* params) {
  const unsigned shared_kilobytes = settings.sm == 90 ? 227 : settings.sm == 80 ? 163 : 99;
  if (threads > entry.threads) return refuse("the block has more threads than its __launch_bounds__");
  if (shared_bytes > 1024 * shared_kilobytes) return refuse("the card has less shared memory");
  launch = entry;
  launch.blocks = blocks, launch.threads = threads, launch.shared_bytes = shared_bytes,
  launch.params = params;
  const std::string failure = run_grid();
  note_launch_end();
  return failure.empty() ? CUDA_SUCCESS : refuse(failure);
}

}  // namespace

extern "C" {

void emulator_configure(const Settings* wanted) {
  // A part of a card that allows no clusters, so that the library launches none.
  if (wanted->multiprocessors != settings.multiprocessors) fake_reset(wanted->multiprocessors, 1);
  settings = *wanted;
}

// The provider answers with emulator_load or emulator_refuse.
void emulator_set_provider(void (*provider)(const char*)) { provide_entry_point = provider; }
void emulator_refuse(const char* reason) { refusal = reason; }

void emulator_load(const char* path) {
  provided = new Module(path);
  if (!provided->handle) provided = nullptr, refusal = dlerror();
}

void emulator_excuse_races(const char* line) {
  if (provided) provided->harmless_races.push_back(line);
}

// For a kernel that is in no library. Returns what went wrong, or null.
const char* emulator_run_block(const char* name, unsigned threads, unsigned shared_bytes,
                               const void* params) {
  Launch entry = find_entry_point(name);
  entry.overlaps_previous = true;
  return run(entry, 1, threads, shared_bytes, params) ? refusal.c_str() : nullptr;
}

DLPackExchangeAPI* fake_wrap_exchange(const DLPackExchangeAPI* api) {
  exchange = fake_exchange = *IN_FAKE_DRIVER(fake_wrap_exchange)(api);
  exchange.dltensor_from_py_object_no_sync = [](void* object, DLTensor* out) {
    if (fake_exchange.dltensor_from_py_object_no_sync(object, out)) return -1;
    note_argument();
    return allow_tensor(nullptr, *out, Tenure::borrowed), 0;
  };
  exchange.managed_tensor_from_py_object_no_sync = [](void* object, DLManagedTensorVersioned** out) {
    if (fake_exchange.managed_tensor_from_py_object_no_sync(object, out)) return -1;
    note_argument();
    return allow_until_deleted(*out), 0;
  };
  exchange.managed_tensor_allocator = [](DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                                         auto set_error) {
    if (fake_exchange.managed_tensor_allocator(prototype, out, context, set_error)) return -1;
    const size_t bytes = allow_until_deleted(*out);
    return std::memset((*out)->dl_tensor.data, 0xff, bytes), 0;  // a workspace starts as NaN
  };
  return &exchange;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return *text = result == CUDA_ERROR_LAUNCH_FAILED ? refusal.c_str() : "refused", CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    return *value = settings.sm / 10, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    return *value = settings.sm % 10, CUDA_SUCCESS;
  return IN_FAKE_DRIVER(cuDeviceGetAttribute)(value, attribute, device);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* mailbox, unsigned) {
  allow_global(mailbox, uintptr_t(mailbox), 4096, Tenure::owned);
  return *address = CUdeviceptr(mailbox), CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  provided = nullptr;
  provide_entry_point(name);
  if (!provided) return CUDA_ERROR_LAUNCH_FAILED;
  const Launch entry = find_entry_point(name);
  if (!entry.entry_point) return refuse("the kernel has no such entry point");
  IN_FAKE_DRIVER(cuLibraryGetKernel)(kernel, library, name);
  const std::lock_guard lock(card_mutex);
  return entry_points[*kernel] = entry, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  if (const CUresult result = IN_FAKE_DRIVER(cuLaunchKernelEx)(config, function, arguments, extra))
    return result;
  const std::lock_guard lock(card_mutex);
  Launch entry = entry_points.at(function);
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      return refuse("clusters are not emulated");
    entry.overlaps_previous |= config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  }
  return run(entry, config->gridDimX, config->blockDimX, config->sharedMemBytes, arguments[0]);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  TensorMap map{TensorMap::kSignature, uint8_t(rank), 0, 0, uintptr_t(base), {}, {}, {}};
  map.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                      : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                               : 4;
  map.swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
  const uint32_t row_bytes = box[0] * map.element_bytes;
  if (rank - 1 >= 5 || map.base % 16) return refuse("the rank is not 1 to 5, or the base is misaligned");
  if (row_bytes % 16 || (map.swizzle_bytes && row_bytes > map.swizzle_bytes))
    return refuse("a row of the box is no multiple of 16 bytes, or is wider than the swizzle");
  for (unsigned axis = 0; axis < rank; ++axis) {
    map.sizes[axis] = sizes[axis], map.box[axis] = box[axis],
    map.byte_strides[axis] = axis ? strides[axis - 1] : 0;
    if (sizes[axis] - 1 >= 1ull << 32 || box[axis] - 1 >= 256 || map.byte_strides[axis] % 16 ||
        map.byte_strides[axis] >> 40)
      return refuse("axis " + std::to_string(axis) + " has a bad size, box or stride");
  }
  static_assert(sizeof map <= sizeof *encoded);
  std::memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace emulator
