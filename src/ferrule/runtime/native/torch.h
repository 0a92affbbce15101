// What native code knows of PyTorch. All of it comes from `runtime/torch_calls.py`.
#pragma once

#include "python.h"

namespace fr {

// Its members are those of `QuickPaths`, and then the class `Watch`. They are never freed.
struct Torch {
  PyObject *is_negated, *empty_on_cpu, *empty_on_cuda, *dtypes, *count_writes;
  PyObject *level_owner, *level_name;
  bool (*is_key_included)(uint16_t);
  bool (*is_grad_enabled)();
  const char* keys;
  bool (*is_key_excluded)(uint16_t);
  const char* autocast_keys;
  PyObject *make_watch, *requires_grad;

  bool read(PyObject* description) {
    if (requires_grad) return true;
    return PyArg_ParseTuple(description, "OOOOOOOKKyKyO", &is_negated, &empty_on_cpu, &empty_on_cuda,
                            &dtypes, &count_writes, &level_owner, &level_name, &is_key_included,
                            &is_grad_enabled, &keys, &is_key_excluded, &autocast_keys,
                            &make_watch) &&
           (requires_grad = PyUnicode_InternFromString("requires_grad"));
  }

  // PyTorch can negate a tensor by setting a flag, of which DLPack says nothing.
  bool may_be_negated(PyObject* tensor) const {
    return Reference(PyObject_CallFunctionObjArgs(is_negated, tensor, nullptr)) != python_false;
  }

  // By a tracer, a transform, a dispatch mode or forward-mode AD. In doubt, Python decides.
  bool thread_may_be_watched() const {
    if (!is_key_included || !is_grad_enabled) return true;
    for (const char* key = keys; *key; ++key)
      if (is_key_included(uint8_t(*key))) return true;
    Reference level = PyObject_GetAttr(level_owner, level_name);
    if (!level) PyErr_Clear();
    return !level || PyLong_AsLongLong(level) >= 0;
  }

  bool thread_may_autocast() const {
    if (!is_key_excluded) return true;
    for (const char* key = autocast_keys; *key; ++key)
      if (!is_key_excluded(uint8_t(*key))) return true;
    return false;
  }

  // Only for a thread that is not watched.
  bool may_need_gradient(PyObject* tensor) const {
    if (!is_grad_enabled()) return false;
    Reference answer = PyObject_GetAttr(tensor, requires_grad);
    if (!answer) PyErr_Clear();
    return answer != python_false;
  }
};

}  // namespace fr
