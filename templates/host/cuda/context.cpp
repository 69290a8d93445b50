#include "host/cuda/context.h"

#include <map>

#include "host/bad_values.h"
#include "host/cuda/libcuda.h"
#include "host/error.h"

namespace attngen {
namespace {

CUcontext current_handle() {
  CUcontext handle;
  libcuda().check(libcuda().cuCtxGetCurrent(&handle), "read the current context");
  return handle;
}

bool is_default(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUstreamCaptureMode exchange_capture_mode(CUstreamCaptureMode mode) {
  libcuda().cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

Context::Context(CUcontext handle, unsigned long long id) : handle_(handle), id_(id) {
  const Libcuda& cuda = libcuda();
  const CurrentContext current(*this);
  CUdevice device;
  cuda.check(cuda.cuCtxGetDevice(&device), "find the context's GPU");
  device_ = ordinal_of(device);
  CUdevResource resource{};
  cuda.check(cuda.cuCtxGetDevResource(handle, &resource, CU_DEV_RESOURCE_TYPE_SM),
             "count the context's multiprocessors");
  multiprocessors_ = resource.sm.smCount;
}

Context& Context::of(CUcontext handle) {
  unsigned long long id;
  libcuda().check(libcuda().cuCtxGetId(handle, &id), "identify the context");
  thread_local Context* latest = nullptr;
  if (latest && latest->handle_ == handle && latest->id_ == id) return *latest;

  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<CUcontext, unsigned long long>, Context*>;  // outlives exit
  const std::lock_guard lock(mutex);
  Context*& context = known[{handle, id}];
  if (!context) context = new Context(handle, id);
  return *(latest = context);
}

Context* Context::find(int device, void* given) {
  const CUstream stream = static_cast<CUstream>(given);
  if (is_default(stream)) {
    const CUcontext handle = current_handle();
    Context* context = handle ? &of(handle) : nullptr;
    return context && context->device_ == device ? context : nullptr;
  }
  CUcontext handle;
  libcuda().check(libcuda().cuStreamGetCtx(stream, &handle), "find the stream's context");
  Context& context = of(handle);
  require(context.device_ == device, "stream must be one of device ", device, ", got one of device ",
          context.device_);
  return &context;
}

Context& Context::open(int device, void* stream) {
  if (Context* context = find(device, stream)) return *context;
  return of(primary_context(device));
}

Mailbox* Context::mailbox() {
  std::call_once(has_mailbox_, [&] {
    // Memory that the driver allocated would vanish with the context, while `deliver` still reads it.
    const Libcuda& cuda = libcuda();
    const RelaxedCapture relaxed;
    Mailbox& mailbox = bad_values::new_mailbox();
    cuda.check(cuda.cuMemHostRegister(&mailbox, sizeof mailbox, CU_MEMHOSTREGISTER_DEVICEMAP),
               "map a page of host memory");
    CUdeviceptr address;
    cuda.check(cuda.cuMemHostGetDevicePointer(&address, &mailbox, 0), "map a page of host memory");
    mailbox_ = reinterpret_cast<Mailbox*>(address);
  });
  return mailbox_;
}

CurrentContext::CurrentContext(const Context& context) : pushed_(current_handle() != context.handle_) {
  if (pushed_) libcuda().check(libcuda().cuCtxPushCurrent(context.handle_), "switch to the tensors' GPU");
}

CurrentContext::~CurrentContext() {
  CUcontext popped;
  if (pushed_) libcuda().cuCtxPopCurrent(&popped);
}

RelaxedCapture::RelaxedCapture() : earlier_mode_(exchange_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED)) {}

RelaxedCapture::~RelaxedCapture() { exchange_capture_mode(CUstreamCaptureMode(earlier_mode_)); }

}  // namespace attngen
