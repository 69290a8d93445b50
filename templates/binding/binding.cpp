#include "binding/binding.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>

namespace attngen::binding {
namespace {

constexpr int32_t kForeignDtype = -1;

// tvm-ffi already holds the error.
struct Raised {};

void check_ffi(int code) {
  if (code != 0) throw Raised{};
}

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw Failure{"ValueError", name + reason};
}

[[noreturn]] void refuse_type(const char* name, const char* needed, const TVMFFIAny& value) {
  const TVMFFIByteArray key = TVMFFIGetTypeInfo(value.type_index)->type_key;
  std::string type(key.data, key.size);
  if (value.type_index == kTVMFFITensor || value.type_index == kTVMFFIShape) type = "a tensor";
  if (value.type_index == kTVMFFIDLTensorPtr) type = "a tensor";
  if (value.type_index == kTVMFFIOpaquePyObject) type = "another kind of object";
  if (value.type_index == kTVMFFIArray) type = "a sequence";
  if (value.type_index == kTVMFFISmallStr || value.type_index == kTVMFFIStr) type = "str";
  throw Failure{"TypeError", std::string(name) + " must be " + needed + ", got " + type};
}

int32_t dtype_of(DLDataType dtype, attngen_dtype bytes) {
  const int bits = dtype.bits * dtype.lanes;
  switch (dtype.code) {
    case kDLFloat:
      return bits == 16 ? ATTNGEN_FP16 : bits == 32 ? ATTNGEN_FP32 : kForeignDtype;
    case kDLBfloat:
      return ATTNGEN_BF16;
    case kDLInt:
      return bits == 32   ? ATTNGEN_INT32
             : bits == 64 ? ATTNGEN_INT64
             : bits == 8  ? ATTNGEN_INT8
                          : kForeignDtype;
    case kDLUInt:
      return bits == 8 ? bytes : kForeignDtype;
    case kDLFloat8_e4m3fn:
      return ATTNGEN_FP8_E4M3;
    case kDLFloat8_e5m2:
      return ATTNGEN_FP8_E5M2;
    case kDLFloat4_e2m1fn:
      return ATTNGEN_FP4_E2M1_X2;
    default:
      return kForeignDtype;
  }
}

std::string name_of(DLDataType dtype) {
  if (dtype.code == kDLComplex) return "complex" + std::to_string(dtype.bits);  // which tvm-ffi cannot name
  TVMFFIAny text{};
  check_ffi(TVMFFIDataTypeToString(&dtype, &text));
  if (text.type_index == kTVMFFISmallStr) return {text.v_bytes, text.small_str_len};
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(text.v_obj);
  std::string name(bytes->data, bytes->size);
  TVMFFIObjectDecRef(text.v_obj);
  return name;
}

DLTensor described_tensor(const TVMFFIShapeCell& description) {
  constexpr int kHeader = 4;
  int64_t* numbers = const_cast<int64_t*>(description.data);
  DLTensor tensor{};
  tensor.data = reinterpret_cast<void*>(numbers[0]);
  tensor.dtype = {uint8_t(numbers[1]), uint8_t(numbers[2]), uint16_t(numbers[3])};
  tensor.ndim = int(description.size - kHeader) / 2;
  tensor.shape = numbers + kHeader;
  tensor.strides = tensor.shape + tensor.ndim;
  return tensor;
}

char* address_of(const DLTensor& tensor) { return static_cast<char*>(tensor.data) + tensor.byte_offset; }

size_t contiguous_bytes(const char* name, const DLTensor& tensor) {
  if (std::count(tensor.shape, tensor.shape + tensor.ndim, 0)) return 0;
  int64_t elements = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != elements)
      refuse(name, " must be contiguous, got a stride of " + std::to_string(tensor.strides[axis]) +
                       " on axis " + std::to_string(axis));
    elements *= tensor.shape[axis];
  }
  return elements * tensor.dtype.bits * tensor.dtype.lanes / 8;
}

// A line for each, with tabs between the operation, the argument, the request, the value and the message.
std::string last_bad_values() {
  size_t count;
  const attngen_bad_value* values = attngen_last_bad_values(&count);
  std::ostringstream lines;
  lines.imbue(std::locale::classic());
  for (const attngen_bad_value* value = values; value != values + count; ++value) {
    lines << value->operation << '\t' << value->argument << '\t' << value->request << '\t';
    value->is_real ? lines << "float " << std::setprecision(17) << value->real
                   : lines << "int " << value->integer;
    lines << '\t' << value->message << '\n';
  }
  return lines.str();
}

}  // namespace

const TVMFFIAny& Arguments::take(const char* name) {
  if (next_ == end_) throw Failure{"TypeError", std::string("the operation lacks its argument ") + name};
  return *next_++;
}

void Arguments::finish() const {
  if (next_ != end_) throw Failure{"TypeError", "the operation has too many arguments"};
}

const DLTensor& Arguments::on_device(const char* name, const TVMFFIAny& value) {
  const bool is_borrowed = value.type_index == kTVMFFIDLTensorPtr;
  if (!is_borrowed && value.type_index != kTVMFFITensor) refuse_type(name, "a tensor", value);
  const DLTensor& tensor =
      is_borrowed ? *static_cast<DLTensor*>(value.v_ptr) : *TVMFFITensorGetDLTensorPtr(value.v_obj);
  const auto [type, device] = tensor.device;
  if (type != kDLCUDA || (first_tensor_ && device != device_)) {
    const std::string needed =
        first_tensor_ ? "cuda:" + std::to_string(device_) + " like " + first_tensor_ : "a CUDA device";
    const std::string got = type == kDLCUDA                         ? "cuda:" + std::to_string(device)
                            : type == kDLCPU || type == kDLCUDAHost ? "cpu"
                                                                    : "another kind of device";
    refuse(name, " must be on " + needed + ", got " + got);
  }
  if (!first_tensor_) first_tensor_ = name;
  device_ = device;
  return tensor;
}

DLTensor Arguments::described_or_real(const char* name, const TVMFFIAny& value) {
  return value.type_index == kTVMFFIShape ? described_tensor(*TVMFFIShapeGetCellPtr(value.v_obj))
                                          : on_device(name, value);
}

attngen_tensor Arguments::view_of(const char* name, const DLTensor& tensor, attngen_dtype bytes) {
  attngen_tensor view{address_of(tensor), dtype_of(tensor.dtype, bytes), tensor.ndim, {}, {}};
  // The library refuses a foreign dtype and too many axes, since it knows what is needed.
  if (view.dtype == kForeignDtype && foreign_dtype_.empty())
    foreign_dtype_ = std::string(" (") + name + " is " + name_of(tensor.dtype) + ")";
  for (int axis = 0; axis < std::min(tensor.ndim, ATTNGEN_MAX_DIMS); ++axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides[axis];
  }
  return view;
}

attngen_tensor Arguments::tensor(const char* name, attngen_dtype bytes) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFINone) return {};
  return view_of(name, described_or_real(name, value), bytes);
}

attngen_tensor Arguments::flags(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFINone) return {};
  DLTensor tensor = described_or_real(name, value);
  if (tensor.dtype.code == kDLBool) tensor.dtype.code = kDLUInt;
  return view_of(name, tensor, ATTNGEN_UINT8);
}

TVMFFIShapeCell Arguments::numbers() {
  const TVMFFIAny& value = take("numbers");
  if (value.type_index != kTVMFFIShape) refuse_type("the first argument", "a shape", value);
  return *TVMFFIShapeGetCellPtr(value.v_obj);
}

const char* Arguments::text(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr)
    return texts_.emplace_back(value.v_bytes, value.small_str_len).c_str();
  if (value.type_index != kTVMFFIStr) refuse_type(name, "a str", value);
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return texts_.emplace_back(bytes->data, bytes->size).c_str();
}

bool Arguments::flag(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) refuse_type(name, "a bool", value);
  return value.v_int64 != 0;
}

std::optional<int64_t> Arguments::optional_integer64(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFINone) return std::nullopt;
  if (value.type_index != kTVMFFIInt) refuse_type(name, "an int", value);
  return value.v_int64;
}

std::optional<int32_t> Arguments::optional_integer(const char* name) {
  using Limits = std::numeric_limits<int32_t>;
  const std::optional<int64_t> value = optional_integer64(name);
  if (!value) return std::nullopt;
  return int32_t(std::clamp<int64_t>(*value, Limits::min(), Limits::max()));
}

std::optional<float> Arguments::optional_real(const char* name) {
  const TVMFFIAny& value = take(name);
  if (value.type_index == kTVMFFINone) return std::nullopt;
  if (value.type_index == kTVMFFIInt) return float(value.v_int64);
  if (value.type_index != kTVMFFIFloat) refuse_type(name, "a float", value);
  const float rounded = float(value.v_float64);
  if (rounded == 0 && value.v_float64 != 0) refuse(name, " must fit float32, got a value that rounds to 0");
  return rounded;
}

// In the C interface, zero asks for the default.
float Arguments::nonzero_real(const char* name) {
  const std::optional<float> value = optional_real(name);
  if (value == 0.f) refuse(name, " must be positive and finite, got 0");
  return value.value_or(0);
}

attngen_call Arguments::run_call() {
  attngen_call call{};
  call.size = sizeof(call);
  if (const TVMFFIAny& value = take("workspace"); value.type_index != kTVMFFINone) {
    const DLTensor& workspace = on_device("workspace", value);
    call.workspace_bytes = contiguous_bytes("workspace", workspace);
    // An empty workspace is still the caller's, and is refused if it is too short.
    alignas(16) static char nothing;
    call.workspace = call.workspace_bytes ? address_of(workspace) : &nothing;
  }
  call.backend = integer("backend");
  call.device = device_;
  call.defers_bad_values = mode != Mode::whole;
  call.checks_only = mode == Mode::checks_only;
  call.stream = TVMFFIEnvGetStream(kDLCUDA, device_);
  finish();
  return call;
}

attngen_call Arguments::plan_call() {
  attngen_call call{};
  call.size = sizeof(call);
  call.sm = integer("sm");
  call.device = integer("device");
  call.backend = integer("backend");
  finish();
  return call;
}

void Arguments::check(attngen_status status) const {
  if (status == ATTNGEN_OK) return;
  if (status == ATTNGEN_BAD_VALUE) throw Failure{"attngen.Reported", last_bad_values()};
  if (status == ATTNGEN_BAD_ARGUMENT) throw Failure{"ValueError", attngen_last_error() + foreign_dtype_};
  throw Failure{status == ATTNGEN_NO_KERNEL ? "attngen.NoKernelError" : "RuntimeError", attngen_last_error()};
}

// An allocation is a sixth of a call's host time, so each thread keeps a small one for the default stream.
// Other streams may be under graph capture, or be warming up for it in a memory pool that must end up empty.
Scratch* Scratch::kept_for(const attngen_call& call) {
  thread_local Scratch kept;
  return call.stream ? nullptr : &kept;
}

bool Scratch::lend_kept(size_t least_bytes, attngen_call& call) {
  const Scratch* kept = kept_for(call);
  if (!kept || !kept->tensor_) return false;
  const DLTensor& tensor = *TVMFFITensorGetDLTensorPtr(kept->tensor_);
  if (tensor.device.device_id != call.device || size_t(tensor.shape[0]) < least_bytes) return false;
  call.workspace = address_of(tensor);
  call.workspace_bytes = tensor.shape[0];
  return true;
}

void Scratch::lend(size_t bytes, attngen_call& call) {
  if (bytes == 0) return;
  constexpr size_t kMostKeptBytes = 16 << 20;  // MLA's decode takes over 8 MiB for 16 heads
  Scratch& owner = kept_for(call) && bytes <= kMostKeptBytes ? *kept_for(call) : *this;
  owner.release();
  int64_t size = bytes;
  DLTensor prototype{nullptr, {kDLCUDA, call.device}, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  check_ffi(TVMFFIEnvTensorAlloc(&prototype, &owner.tensor_));
  call.workspace = address_of(*TVMFFITensorGetDLTensorPtr(owner.tensor_));
  call.workspace_bytes = bytes;
}

void Scratch::release() {
  if (tensor_) TVMFFIObjectDecRef(tensor_);
  tensor_ = nullptr;
}

void write_json(const attngen_plan& plan, TVMFFIAny* result) {
  std::string json = R"({"workspace_bytes": )" + std::to_string(plan.workspace_bytes) + R"(, "kernels": [)";
  for (int i = 0; i < plan.kernel_count; ++i)
    json += (i ? ", \"" : "\"") + std::string(plan.kernels[i]) + '"';
  json += "]";
  if (plan.note) json += R"(, "note": ")" + std::string(plan.note) + '"';
  json += "}";
  const TVMFFIByteArray bytes{json.data(), json.size()};
  check_ffi(TVMFFIStringFromByteArray(&bytes, result));
}

int raise_current_exception() noexcept {
  try {
    throw;
  } catch (const Raised&) {
  } catch (const Failure& failure) {
    TVMFFIErrorSetRaisedFromCStr(failure.kind, failure.message.c_str());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace attngen::binding
