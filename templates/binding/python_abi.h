// The part of CPython's stable ABI, as of 3.10, that the binding uses. Declared here, so that a build needs
// no Python headers and one library serves every version. The interpreter defines these when it loads us;
// they are weak so that the linker still refuses any other undefined name.
#pragma once

#include <sys/types.h>

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* doc;
};
constexpr int kMethFastcall = 0x80;

#define PYTHON_ABI extern "C" __attribute__((weak, visibility("default")))

PYTHON_ABI PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct, PyLong_Type, PyFloat_Type;

PYTHON_ABI void Py_DecRef(PyObject* object);
PYTHON_ABI PyObject* Py_NewRef(PyObject* object);
PYTHON_ABI PyObject* PyBool_FromLong(long value);
PYTHON_ABI PyObject* PyCFunction_NewEx(PyMethodDef* method, PyObject* self, PyObject* module);
PYTHON_ABI PyObject* PyDict_GetItem(PyObject* dict, PyObject* key);
PYTHON_ABI int PyDict_Next(PyObject* dict, ssize_t* position, PyObject** key, PyObject** value);
PYTHON_ABI void PyErr_Clear();
PYTHON_ABI void PyEval_RestoreThread(PyThreadState* state);
PYTHON_ABI PyThreadState* PyEval_SaveThread();
PYTHON_ABI double PyFloat_AsDouble(PyObject* number);
PYTHON_ABI long PyLong_AsLong(PyObject* number);
PYTHON_ABI long long PyLong_AsLongLongAndOverflow(PyObject* number, int* overflow);
PYTHON_ABI void* PyLong_AsVoidPtr(PyObject* number);
PYTHON_ABI PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);
PYTHON_ABI PyObject* PyObject_CallObject(PyObject* function, PyObject* arguments);
PYTHON_ABI PyObject* PyObject_Type(PyObject* object);
PYTHON_ABI int PySequence_Contains(PyObject* collection, PyObject* item);
PYTHON_ABI PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);
PYTHON_ABI PyObject* PyTuple_New(ssize_t size);
PYTHON_ABI int PyTuple_SetItem(PyObject* tuple, ssize_t index, PyObject* stolen);
PYTHON_ABI int PyType_IsSubtype(PyObject* type, PyObject* base);
