// Reads the tensors of one call from Python objects, without copying them.
#pragma once

#include "dlpack.h"
#include "driver.h"

namespace fr {

// Keeps the tensors alive, and finds the device and stream that they share. Needs the GIL.
class FR_API TensorReader {
 public:
  TensorReader() {}
  ~TensorReader();
  TensorReader(const TensorReader&) = delete;

  // Returns a status; a Python exception may be set as well. `name` is for messages.
  int read(PyObject* object, const char* name, FerruleTensor* tensor, bool will_write = false);

  FerruleDevice device{};  // Its kind is 0 until a tensor has been read.
  void* stream = nullptr;

 private:
  int read_dlpack(const dlpack::Tensor&, const char* name, FerruleTensor*);
  int read_buffer(const Py_buffer&, int type, const char* name, FerruleTensor*);
  int read_through_python(PyObject* object, const char* name, FerruleTensor*, bool* is_read_only);
  int join_device(FerruleDevice, const char* name);
  int join_stream(void* current, const char* name);
  struct Hold;
  Hold* new_hold();

  struct Hold {
    Py_buffer buffer;
    PyObject* object;
    Hold* next;
  } few_[8], *holds_ = nullptr;
  int hold_count_ = 0;
  const char *device_owner_ = nullptr, *stream_owner_ = nullptr;
  const dlpack::ExchangeApi* stream_api_ = nullptr;  // The last that was asked for its stream.
};

// If `example` is PyTorch's, a new tensor of this type and shape, made without running Python, and
// its address in `tensor`. Null, with no exception, where `runtime/arrays.py` must make it instead.
FR_API PyObject* make_torch_tensor(PyObject* example, FerruleDevice, FerruleTensor* tensor);

// The slot in which kernels that Python launched directly report failures. A GPU must be current.
FR_API int python_fault_slot(const DeviceScope&, FaultSlot** slot);
// Reports, once, a failure of such a kernel.
FR_API int take_python_fault();

}  // namespace fr
