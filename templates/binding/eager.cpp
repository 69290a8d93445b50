// Makes the usual eager call straight from Python's dict of arguments. It borrows each tensor's description,
// where tvm-ffi would allocate two objects that own it. attngen/_core/eager.py is the other half.
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <memory>

#include "binding/binding.h"
#include "binding/python_abi.h"

namespace attngen::binding {
namespace {

// The fields of eager.py's tuples, and its views.
enum Setup { kEntry, kSlots, kTensorType, kExchange, kGradEnabled, kAnyRequiresGrad, kMarkWritten, kRaise };
enum Slot { kNumber, kView, kWrittenName, kUnless };
enum View { kAsGiven, kTransposed, kSqueezed };

constexpr int kMostValues = 64;

struct DecRef {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, DecRef>;

// Python already holds the exception.
struct PythonError {};

Owned checked(PyObject* result) { return result ? Owned(result) : throw PythonError{}; }
bool is_given(PyObject* value) { return value && value != &_Py_NoneStruct; }

class Objects {
 public:
  void add(PyObject* object) { items_[count_++] = object; }
  bool empty() const { return count_ == 0; }
  Owned tuple() const {
    Owned tuple = checked(PyTuple_New(count_));
    for (int i = 0; i < count_; ++i) PyTuple_SetItem(tuple.get(), i, Py_NewRef(items_[i]));
    return tuple;
  }

 private:
  PyObject* items_[kMostValues];
  int count_ = 0;
};

// With axes of its own, since another thread may reshape the tensor once the GIL is released.
struct BorrowedTensor {
  DLTensor tensor;
  int64_t shape[ATTNGEN_MAX_DIMS], strides[ATTNGEN_MAX_DIMS];

  bool may_have_gradient() const { return tensor.dtype.code != kDLInt && tensor.dtype.code != kDLUInt; }

  bool borrow(PyObject* object, View view, const DLPackExchangeAPI& exchange) {
    if (exchange.dltensor_from_py_object_no_sync(object, &tensor) != 0) return PyErr_Clear(), false;
    if (tensor.device.device_type != kDLCUDA || tensor.ndim > ATTNGEN_MAX_DIMS) return false;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      shape[axis] = tensor.shape[axis];
      strides[axis] = tensor.strides[axis];
    }
    tensor.shape = shape;
    tensor.strides = strides;
    if (view == kAsGiven) return true;
    const int last = tensor.ndim - 1;
    if (last < 1 || (view == kSqueezed && shape[last - 1] != 1)) return false;
    std::swap(shape[last - 1], shape[last]);
    std::swap(strides[last - 1], strides[last]);
    if (view == kSqueezed) --tensor.ndim;
    return true;
  }
};

class EagerCall {
 public:
  explicit EagerCall(PyObject* setup)
      : setup_(setup), exchange_(*static_cast<DLPackExchangeAPI*>(PyLong_AsVoidPtr(field(kExchange)))) {}

  // False if some argument is not a CUDA tensor, a plain number or None.
  bool read(PyObject* given, PyObject* workspace, PyObject* backend, PyObject* new_names) {
    PyObject *const slots = field(kSlots), *name, *value;
    for (ssize_t position = 0; PyDict_Next(given, &position, &name, &value);) {
      PyObject* const slot = PyDict_GetItem(slots, name);
      if (!slot || !add(value, View(PyLong_AsLong(PyTuple_GetItem(slot, kView))))) return false;
      numbers_[count_ - 1] = PyLong_AsLong(PyTuple_GetItem(slot, kNumber));
      if (last().type_index != kTVMFFIDLTensorPtr) continue;
      if (borrowed_[count_ - 1].may_have_gradient()) differentiable_.add(value);
      if (is_written(slot, given, new_names)) written_.add(value);
    }
    numbers_shape_.cell = {numbers_, size_t(count_)};
    values_[0] = {};
    values_[0].type_index = kTVMFFIShape;
    values_[0].v_obj = &numbers_shape_.header;
    return device_ >= 0 && add(workspace, kAsGiven) && add(backend, kAsGiven);
  }

  bool tracks_gradients() const {
    return is_true(field(kGradEnabled), nullptr) &&
           is_true(field(kAnyRequiresGrad), differentiable_.tuple().get());
  }

  // False if torch has no stream for the device.
  bool launch() const {
    void* stream;
    if (exchange_.current_work_stream(kDLCUDA, device_, &stream) != 0) return PyErr_Clear(), false;
    if (enter(stream) != 0) checked(PyObject_CallObject(field(kRaise), nullptr));
    if (!written_.empty())
      checked(PyObject_CallFunctionObjArgs(field(kMarkWritten), written_.tuple().get(), nullptr));
    return true;
  }

 private:
  PyObject* field(Setup index) const { return PyTuple_GetItem(setup_, index); }
  TVMFFIAny& last() { return values_[count_]; }

  static bool is_true(PyObject* function, PyObject* arguments) {
    return checked(PyObject_CallObject(function, arguments)).get() == &_Py_TrueStruct;
  }

  static bool is_written(PyObject* slot, PyObject* given, PyObject* new_names) {
    PyObject* const name = PyTuple_GetItem(slot, kWrittenName);
    if (!is_given(name) || is_given(PyDict_GetItem(given, PyTuple_GetItem(slot, kUnless)))) return false;
    const int is_new = PySequence_Contains(new_names, name);
    return is_new < 0 ? throw PythonError{} : !is_new;
  }

  bool add(PyObject* object, View view) {
    if (count_ == kMostValues) return false;
    BorrowedTensor& borrowed = borrowed_[count_++];
    TVMFFIAny& value = last() = {};
    if (object == &_Py_NoneStruct) return true;
    const Owned type(PyObject_Type(object));
    int overflow = 0;
    if (object == &_Py_TrueStruct || object == &_Py_FalseStruct) {
      value.type_index = kTVMFFIBool;
      value.v_int64 = object == &_Py_TrueStruct;
    } else if (type.get() == &PyLong_Type) {
      value.type_index = kTVMFFIInt;
      value.v_int64 = PyLong_AsLongLongAndOverflow(object, &overflow);
    } else if (type.get() == &PyFloat_Type) {
      value.type_index = kTVMFFIFloat;
      value.v_float64 = PyFloat_AsDouble(object);
    } else if (PyType_IsSubtype(type.get(), field(kTensorType)) && borrowed.borrow(object, view, exchange_)) {
      value.type_index = kTVMFFIDLTensorPtr;
      value.v_ptr = &borrowed.tensor;
      device_ = borrowed.tensor.device.device_id;  // the operation refuses tensors on several
    } else {
      return false;
    }
    return !overflow;
  }

  // Calls the operation's export in the surroundings that tvm-ffi would give it.
  int enter(void* stream) const {
    const auto entry = reinterpret_cast<TVMFFISafeCallType>(PyLong_AsVoidPtr(field(kEntry)));
    void* outer_stream;
    DLPackManagedTensorAllocator outer_allocator;
    if (TVMFFIEnvSetStream(kDLCUDA, device_, stream, &outer_stream) != 0) return -1;
    TVMFFIEnvSetDLPackManagedTensorAllocator(exchange_.managed_tensor_allocator, 0, &outer_allocator);
    PyThreadState* const thread = PyEval_SaveThread();  // a launch waits while the stream's queue is full
    TVMFFIAny result{};
    const int code = entry(nullptr, values_, 1 + count_, &result);
    PyEval_RestoreThread(thread);
    TVMFFIEnvSetDLPackManagedTensorAllocator(outer_allocator, 0, nullptr);
    TVMFFIEnvSetStream(kDLCUDA, device_, outer_stream, nullptr);
    return code;
  }

  PyObject* const setup_;
  const DLPackExchangeAPI& exchange_;
  int count_ = 0, device_ = -1;
  TVMFFIAny values_[1 + kMostValues];  // the numbers, and then `count_` values
  int64_t numbers_[kMostValues];
  struct {
    TVMFFIObject header;
    TVMFFIShapeCell cell;
  } numbers_shape_{};
  BorrowedTensor borrowed_[kMostValues];
  Objects differentiable_, written_;
};

// launch(given, workspace, backend, new) says whether it made the call. If not, it has done nothing.
PyObject* launch(PyObject* setup, PyObject* const* arguments, ssize_t count) try {
  EagerCall call(setup);
  return PyBool_FromLong(count == 4 && call.read(arguments[0], arguments[1], arguments[2], arguments[3]) &&
                         !call.tracks_gradients() && call.launch());
} catch (const PythonError&) {
  return nullptr;
}

}  // namespace
}  // namespace attngen::binding

// Returns `launch` as a Python function. The caller holds the GIL.
extern "C" ATTNGEN_API PyObject* attngen_private_launcher(PyObject* setup) {
  static PyMethodDef method{"launch", attngen::binding::launch, kMethFastcall, nullptr};
  return PyCFunction_NewEx(&method, setup, nullptr);
}

// Has tvm-ffi raise the error that an export has just left with it.
extern "C" ATTNGEN_API int __tvm_ffi_raise_failure(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) {
  return -1;
}
