// Reads the tensors of one call from Python objects, without copying them.
#pragma once

#include "dlpack.h"
#include "driver.h"

namespace fr {

// What to do with a tensor that PyTorch may be tracing or differentiating, or that is not plain.
enum class IfWatched {
  read,  // PyTorch's dispatcher has seen the call, or it is not a call.
  stop,  // Fail with `has_stopped`, so that the caller can go through the dispatcher.
  ask,   // Leave it to `Watch` in `runtime/torch_calls.py`. Call `finish` too.
};

struct TensorType;

// Keeps the tensors alive, and finds the device and stream that they share. Needs the GIL.
class FR_API TensorReader {
 public:
  // `callee` is for messages.
  explicit TensorReader(IfWatched if_watched = IfWatched::read, const char* callee = "")
      : if_watched_(if_watched), callee_(callee) {}
  ~TensorReader();
  TensorReader(const TensorReader&) = delete;

  // Returns a status; a Python exception may be set as well. `name` is for messages.
  int read(PyObject* object, const char* name, FerruleTensor* tensor, bool will_write = false);
  // Tells PyTorch what was written, even by a call that failed. Returns the call's final status.
  int finish(int status);

  FerruleDevice device{};  // Its kind is 0 until a tensor has been read.
  void* stream = nullptr;
  bool has_stopped = false;

 private:
  bool may_be_watched(const TensorType&, PyObject* object);
  int admit(PyObject* object, const char* name);
  int read_memory(const TensorType&, PyObject* object, const char* name, FerruleTensor*,
                  bool will_write);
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
  const IfWatched if_watched_;
  const char* const callee_;
  bool is_thread_unwatched_ = false;
  Reference watch_, written_;  // A `Watch`, and a list of PyTorch's tensors. Either may be null.
  const char *device_owner_ = nullptr, *stream_owner_ = nullptr;
  const dlpack::ExchangeApi* stream_api_ = nullptr;  // The last that was asked for its stream.
};

// If `example` is PyTorch's, a new tensor of this type and shape, made without running Python, and
// its address in `tensor`. Null, with no exception, where `runtime/arrays.py` must make it instead.
FR_API PyObject* make_torch_tensor(PyObject* example, FerruleDevice, FerruleTensor* tensor);

// The slot in which kernels that Python launched directly report failures. A GPU must be current.
FR_API int python_fault_slot(const DeviceScope&, FaultSlot** slot);
// Reports, once, a failure of such a kernel in the current CUDA context.
FR_API int take_python_fault();

}  // namespace fr
