// The part of Python's stable ABI that we use, declared here so that no headers are needed.
#pragma once

#include "support.h"

#pragma GCC visibility push(default)
extern "C" {

struct PyObject;
typedef long Py_ssize_t;

struct Py_buffer {
  void* buf;
  PyObject* obj;
  Py_ssize_t len, itemsize;
  int readonly, ndim;
  char* format;
  Py_ssize_t *shape, *strides, *suboffsets;
  void* internal;
};

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, Py_ssize_t count);
  int flags;
  const char* doc;
};
constexpr int METH_FASTCALL = 0x80, PyBUF_RECORDS_RO = 0x1c;

extern PyObject _Py_NoneStruct, _Py_FalseStruct;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
int Py_IsInitialized();
PyObject* Py_BuildValue(const char*, ...);
int PyArg_ParseTuple(PyObject*, const char*, ...);
PyObject* PyObject_Type(PyObject*);
PyObject* PyObject_Repr(PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_GetAttrString(PyObject*, const char*);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_CallMethod(PyObject*, const char* name, const char*, ...);
int PyObject_CheckBuffer(PyObject*);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int flags);
void PyBuffer_Release(Py_buffer*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyCapsule_New(void*, const char* name, void (*destructor)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
void* PyCapsule_GetContext(PyObject*);
int PyCapsule_SetContext(PyObject*, void*);
int PyCapsule_IsValid(PyObject*, const char* name);
PyObject* PyTuple_New(Py_ssize_t);
Py_ssize_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, Py_ssize_t);
int PyTuple_SetItem(PyObject*, Py_ssize_t, PyObject*);
PyObject* PyList_New(Py_ssize_t);
int PyList_Append(PyObject*, PyObject*);
PyObject* PyLong_FromLongLong(long long);
long long PyLong_AsLongLong(PyObject*);
unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyNumber_Index(PyObject*);
double PyFloat_AsDouble(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, Py_ssize_t*);
PyObject* PyUnicode_InternFromString(const char*);
PyObject* PyErr_Occurred();
PyObject* PyErr_NoMemory();
void PyErr_Clear();
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
int PyErr_CheckSignals();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyGILState_Ensure();
void PyGILState_Release(int);
}
#pragma GCC visibility pop

namespace fr {

inline PyObject* const python_none = &_Py_NoneStruct;
inline PyObject* const python_false = &_Py_FalseStruct;

// Owns one reference.
class Reference {
 public:
  Reference(PyObject* owned = nullptr) : object_(owned) {}
  ~Reference() { reset(nullptr); }
  Reference(const Reference&) = delete;
  void reset(PyObject* owned) {
    if (object_) Py_DecRef(object_);
    object_ = owned;
  }
  PyObject* release() {
    PyObject* owned = object_;
    object_ = nullptr;
    return owned;
  }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

inline PyObject* share(PyObject* object) {
  Py_IncRef(object);
  return object;
}

inline PyObject* shape_tuple(const FerruleTensor& tensor) {
  PyObject* shape = PyTuple_New(tensor.rank);
  for (int axis = 0; shape && axis < tensor.rank; ++axis)
    PyTuple_SetItem(shape, axis, PyLong_FromLongLong(tensor.shape[axis]));
  return shape;
}

// Stops a call when a signal's handler raises, and leaves that exception set.
FR_API extern FerruleInterrupt python_signals;

template <class Function>
int without_gil(Function run) {
  void* state = PyEval_SaveThread();
  int status = run();
  PyEval_RestoreThread(state);
  return status;
}

// Raises the FerruleError for a status with the thread's error text, unless a Python exception is
// already on its way. Returns null.
FR_API PyObject* raise(int status);

}  // namespace fr
