#include "host/device.h"

#include <atomic>
#include <vector>

#include "host/cuda/libcuda.h"
#include "host/error.h"

namespace attngen {
namespace {

struct Device {
  Card card;
  char name[256];
  std::atomic<CUcontext> context{nullptr};  // retained at first use, for good
};

std::vector<Device> list_devices() {
  const Libcuda& cuda = libcuda();
  int count = 0;
  cuda.check(cuda.cuDeviceGetCount(&count), "count the GPUs");
  std::vector<Device> devices(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice handle;
    cuda.check(cuda.cuDeviceGet(&handle, ordinal), "find a GPU");
    const auto attribute = [&](CUdevice_attribute which) {
      int value;
      cuda.check(cuda.cuDeviceGetAttribute(&value, which, handle), "query a GPU");
      return value;
    };
    const int sm = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                   attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    Device& device = devices[ordinal];
    cuda.check(cuda.cuDeviceGetName(device.name, sizeof device.name, handle), "query a GPU");
    device.card = {sm, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), handle, device.name};
  }
  return devices;
}

Device& device_at(int ordinal) {
  static std::vector<Device>& devices = *new std::vector<Device>(list_devices());  // outlives exit handlers
  require(size_t(ordinal) < devices.size(), "device must be one of the ", devices.size(),
          " visible GPUs, got ", ordinal);
  return devices[ordinal];
}

}  // namespace

Card card_of(int device) { return device_at(device).card; }

Card largest_card(int sm) {
  constexpr Card kLargest[] = {{80, 124, 0},  {86, 84, 0},   {89, 142, 0}, {90, 132, 0},
                               {100, 152, 0}, {103, 160, 0}, {120, 188, 0}};
  for (const Card& card : kLargest)
    if (card.sm == sm) return card;
  return {sm, 192, 0};  // more than any of the above
}

int ordinal_of(int handle) {
  int ordinal = 0;
  while (device_at(ordinal).card.handle != handle) ++ordinal;
  return ordinal;
}

CUcontext primary_context(int ordinal) {
  Device& device = device_at(ordinal);
  CUcontext context = device.context;
  if (!context) {  // Threads that race here all get the same context.
    libcuda().check(libcuda().cuDevicePrimaryCtxRetain(&context, device.card.handle), "open the GPU");
    device.context = context;
  }
  return context;
}

}  // namespace attngen
