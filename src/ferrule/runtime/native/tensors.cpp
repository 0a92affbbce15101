#include "tensors.h"

#include <stdlib.h>
#include <string.h>

#include "torch.h"

namespace fr {

struct TensorType {
  PyObject* type;                  // Null, with an exception, if it could not be described.
  const dlpack::ExchangeApi* api;  // Null if it has none.
  bool is_torch;
  int is_plain;  // A type of PyTorch's that overrides nothing.
};

namespace {

PyObject *raise_hook, *export_hook, *torch_hook;
Torch torch;

TensorType describe_type(PyObject* type) {
  Reference capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
  auto* api = capsule ? (dlpack::ExchangeApi*)PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
                      : nullptr;
  PyErr_Clear();
  while (api && api->major != 1) api = api->previous;
  TensorType found{type, api && api->view_of_object ? api : nullptr};
  Reference answer = PyObject_CallFunctionObjArgs(torch_hook, type, nullptr);
  if (answer == python_none) return found;
  PyObject* functions;
  found.is_torch = answer && PyArg_ParseTuple(answer, "pO", &found.is_plain, &functions) &&
                   torch.read(functions);
  return found.is_torch ? found : TensorType{};
}

TensorType type_of(PyObject* object) {
  static TensorType recent[16];  // Guarded by the GIL.
  static unsigned next;
  Reference type = PyObject_Type(object);
  for (const TensorType& known : recent)
    if (known.type == type) return known;
  const TensorType found = describe_type(type);
  if (!found.type) return found;
  type.release();
  TensorType& place = recent[next++ % 16];
  Reference evicted = place.type;
  return place = found;
}

// For what a Python function returned. Its exception is raised in place of the status.
int status_of(PyObject* owned) { return Reference(owned) ? FERRULE_OK : FERRULE_BAD_ARGUMENT; }

int buffer_type(const Py_buffer& buffer) {
  const char* format = buffer.format ? buffer.format : "B";
  format += *format && strchr("@=<", *format);
  if (!format[0] || format[1]) return 0;
  int size_class = ctz(uint64_t(buffer.itemsize));
  if (strchr("bhilq", *format)) return FERRULE_INT8 + size_class;
  if (strchr("BHILQ", *format)) return FERRULE_UINT8 + size_class;
  switch (*format) {
    case '?':
      return FERRULE_BOOL;
    case 'e':
      return FERRULE_FLOAT16;
    case 'f':
      return FERRULE_FLOAT32;
    case 'd':
      return FERRULE_FLOAT64;
    default:
      return 0;
  }
}

// `strides` are counted in `unit`s to an element, and may be null for a dense tensor.
int read_layout(int rank, const int64_t* shape, const int64_t* strides, int64_t unit,
                const char* name, FerruleTensor* tensor) {
  if (rank > FERRULE_MAX_RANK)
    return fail(FERRULE_BAD_ARGUMENT, "`%s` has %d axes, and the most is %d. Reshape it first",
                name, rank, FERRULE_MAX_RANK);
  tensor->rank = rank;
  tensor->version = 0;
  for (int axis = 0; axis < rank; ++axis) tensor->shape[axis] = shape[axis];
  int64_t count = element_count(*tensor), dense = unit;
  if (count < 0)
    return fail(FERRULE_BAD_ARGUMENT, "`%s` is too large: its shape is %s", name,
                shape_text(shape, rank).text);
  for (int axis = rank - 1; axis >= 0 && strides && count; dense *= shape[axis--]) {
    if (shape[axis] == 1 || strides[axis] == dense) continue;
    int64_t in_elements[FERRULE_MAX_RANK];
    for (int each = 0; each < rank; ++each) in_elements[each] = strides[each] / unit;
    return fail(FERRULE_BAD_ARGUMENT,
                "`%s` must be contiguous, but its shape %s has strides %s. Copy it first, with "
                ".contiguous() or ascontiguousarray()",
                name, shape_text(shape, rank).text, shape_text(in_elements, rank).text);
  }
  if (count && !tensor->data)
    return fail(FERRULE_BAD_ARGUMENT, "`%s` has a shape but no memory", name);
  return FERRULE_OK;
}

template <class Managed>
struct Export {
  Managed managed;
  FerruleTensor layout;
  int64_t strides[FERRULE_MAX_RANK];

  static constexpr const char* name =
      is_same<Managed, dlpack::Versioned> ? "dltensor_versioned" : "dltensor";

  static PyObject* capsule(PyObject* owner, const FerruleTensor& tensor, FerruleDevice device) {
    auto* self = (Export*)calloc(1, sizeof(Export));
    if (!self) return PyErr_NoMemory();
    self->layout = tensor;
    for (int64_t axis = tensor.rank - 1, dense = 1; axis >= 0; dense *= tensor.shape[axis--])
      self->strides[axis] = dense;
    self->managed.tensor = {tensor.data,        device,
                            tensor.rank,        dlpack::type_of(tensor.type),
                            self->layout.shape, self->strides};
    if constexpr (is_same<Managed, dlpack::Versioned>) self->managed.major = 1;
    self->managed.context = share(owner);
    self->managed.deleter = [](Managed* managed) {
      if (Py_IsInitialized()) {
        int state = PyGILState_Ensure();
        Py_DecRef((PyObject*)managed->context);
        PyGILState_Release(state);
      }
      free(managed);
    };
    return PyCapsule_New(self, name, [](PyObject* capsule) {
      // A consumer renames the capsule when it takes the tensor over.
      if (!PyCapsule_IsValid(capsule, name)) return;
      auto* managed = (Managed*)PyCapsule_GetPointer(capsule, name);
      managed->deleter(managed);
    });
  }
};

}  // namespace

PyObject* raise(int status) {
  if (!PyErr_Occurred()) Py_DecRef(PyObject_CallFunction(raise_hook, "iy", status, error_text()));
  return nullptr;
}

TensorReader::~TensorReader() {
  for (; Hold* hold = holds_; --hold_count_) {
    holds_ = hold->next;
    if (hold->buffer.obj) PyBuffer_Release(&hold->buffer);
    Py_DecRef(hold->object);
    if (hold_count_ > 8) free(hold);
  }
}

TensorReader::Hold* TensorReader::new_hold() {
  Hold* hold = hold_count_ < 8 ? &few_[hold_count_] : (Hold*)malloc(sizeof(Hold));
  if (!hold) return nullptr;
  ++hold_count_;
  *hold = {{}, nullptr, holds_};
  return holds_ = hold;
}

int TensorReader::read(PyObject* object, const char* name, FerruleTensor* tensor, bool will_write) {
  const TensorType type = type_of(object);
  if (!type.type) return FERRULE_BAD_ARGUMENT;
  if (!type.is_torch) return read_memory(type, object, name, tensor, will_write);
  if (if_watched_ != IfWatched::read && may_be_watched(type, object)) FR_TRY(admit(object, name));
  if (int status = read_memory(type, object, name, tensor, will_write)) {
    if (if_watched_ == IfWatched::read) return status;
    // A tensor on `meta` shows only here, which spares all others a question.
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    if (!admit(object, name)) return PyErr_Restore(kind, error, traceback), status;
    Py_DecRef(kind), Py_DecRef(error), Py_DecRef(traceback);
    return status;
  }
  if (!will_write) return FERRULE_OK;
  if (!written_) written_.reset(PyList_New(0));
  return written_ && !PyList_Append(written_, object) ? FERRULE_OK : FERRULE_OUT_OF_MEMORY;
}

bool TensorReader::may_be_watched(const TensorType& type, PyObject* object) {
  if (!is_thread_unwatched_)  // Only a plugin, which stops, has a rule for autocast.
    is_thread_unwatched_ = !torch.thread_may_be_watched() &&
                           !(if_watched_ == IfWatched::stop && torch.thread_may_autocast());
  return !is_thread_unwatched_ || !type.is_plain || torch.may_need_gradient(object);
}

int TensorReader::admit(PyObject* object, const char* name) {
  if ((has_stopped = if_watched_ == IfWatched::stop)) return FERRULE_BAD_ARGUMENT;
  if (!watch_) watch_.reset(PyObject_CallFunction(torch.make_watch, "s", callee_));
  if (!watch_) return FERRULE_BAD_ARGUMENT;
  return status_of(PyObject_CallMethod(watch_, "admit", "Os", object, name));
}

int TensorReader::finish(int status) {
  if (!written_) return status;
  PyObject *kind = nullptr, *error, *traceback;
  if (status) PyErr_Fetch(&kind, &error, &traceback);
  const int told =
      status_of(PyObject_CallFunctionObjArgs(torch.count_writes, (PyObject*)written_, nullptr));
  if (kind) PyErr_Restore(kind, error, traceback);
  if (status || told || !watch_) return status ? status : told;
  return status_of(PyObject_CallMethod(watch_, "finish", "O", (PyObject*)written_));
}

int TensorReader::read_memory(const TensorType& described, PyObject* object, const char* name,
                              FerruleTensor* tensor, bool will_write) {
  if (const dlpack::ExchangeApi* api = described.api) {
    dlpack::Tensor view;
    if (!(described.is_torch && torch.may_be_negated(object)) &&
        !api->view_of_object(object, &view)) {
      FR_TRY(read_dlpack(view, name, tensor));
      if (device.kind == FERRULE_CPU || api == stream_api_) return FERRULE_OK;
      void* current = nullptr;
      if (api->current_stream(dlpack::cuda, device.index, &current)) return FERRULE_DEVICE_FAILED;
      stream_api_ = api;
      return join_stream(current, name);
    }
    PyErr_Clear();  // The slow way explains what is wrong.
  }
  if (!new_hold()) return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  Py_buffer& buffer = holds_->buffer;
  bool is_read_only = false;
  int type = 0;
  if (PyObject_CheckBuffer(object) && !PyObject_GetBuffer(object, &buffer, PyBUF_RECORDS_RO))
    type = buffer_type(buffer);
  if (type) {
    is_read_only = buffer.readonly;
    FR_TRY(read_buffer(buffer, type, name, tensor));
  } else {
    PyErr_Clear();
    FR_TRY(read_through_python(object, name, tensor, &is_read_only));
  }
  if (will_write && is_read_only)
    return fail(FERRULE_BAD_ARGUMENT, "`%s` is written to, but it is read-only. Pass a copy", name);
  return FERRULE_OK;
}

int TensorReader::read_buffer(const Py_buffer& buffer, int type, const char* name,
                              FerruleTensor* tensor) {
  tensor->data = buffer.buf;
  tensor->type = type;
  FR_TRY(read_layout(buffer.ndim, buffer.shape, buffer.strides, buffer.itemsize, name, tensor));
  return join_device({FERRULE_CPU, 0}, name);
}

int TensorReader::read_dlpack(const dlpack::Tensor& view, const char* name, FerruleTensor* tensor) {
  tensor->data = view.data ? (char*)view.data + view.byte_offset : nullptr;
  tensor->type = dlpack::find_type(view.type);
  if (!tensor->type)
    return fail(
        FERRULE_BAD_ARGUMENT,
        "`%s` must hold booleans, integers or real floats, but has DLPack type %d of %d bits", name,
        view.type.code, view.type.bits);
  FR_TRY(read_layout(view.rank, view.shape, view.strides, 1, name, tensor));
  int kind = view.device.kind;
  if (kind == dlpack::cpu || kind == dlpack::cuda_host) return join_device({FERRULE_CPU, 0}, name);
  if (kind == dlpack::cuda || kind == dlpack::cuda_managed)
    return join_device({FERRULE_CUDA, view.device.index}, name);
  return fail(FERRULE_BAD_ARGUMENT,
              "`%s` must be on the CPU or a CUDA GPU, but is on DLPack device %d", name, kind);
}

int TensorReader::read_through_python(PyObject* object, const char* name, FerruleTensor* tensor,
                                      bool* is_read_only) {
  PyObject *capsule, *current;
  int type;
  holds_->object = PyObject_CallFunction(export_hook, "Oy", object, name);
  if (!holds_->object || !PyArg_ParseTuple(holds_->object, "OiO", &capsule, &type, &current))
    return FERRULE_BAD_ARGUMENT;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    auto* managed = (dlpack::Versioned*)PyCapsule_GetPointer(capsule, "dltensor_versioned");
    *is_read_only = managed->flags & dlpack::read_only_flag;
    FR_TRY(read_dlpack(managed->tensor, name, tensor));
  } else if (PyCapsule_IsValid(capsule, "dltensor")) {
    FR_TRY(read_dlpack(*(dlpack::Tensor*)PyCapsule_GetPointer(capsule, "dltensor"), name, tensor));
  } else {
    return fail(FERRULE_BAD_ARGUMENT, "the __dlpack__ method of `%s` did not return a tensor",
                name);
  }
  if (type) tensor->type = type;
  return current == python_none ? FERRULE_OK : join_stream(PyLong_AsVoidPtr(current), name);
}

int TensorReader::join_device(FerruleDevice found, const char* name) {
  if (!device.kind) {
    device = found;
    device_owner_ = name;
  }
  if (same_device(device, found)) return FERRULE_OK;
  return fail(FERRULE_BAD_ARGUMENT,
              "all tensors must be on one device, but `%s` is on %s and `%s` is on %s. Move one",
              device_owner_, device_text(device).text, name, device_text(found).text);
}

int TensorReader::join_stream(void* current, const char* name) {
  if (current == (void*)1) current = nullptr;  // Both name the legacy default stream.
  if (!stream_owner_) {
    stream = current;
    stream_owner_ = name;
  }
  if (stream == current) return FERRULE_OK;
  return fail(FERRULE_BAD_ARGUMENT,
              "`%s` and `%s` come from libraries whose current streams differ. Make one stream "
              "current in both",
              stream_owner_, name);
}

PyObject* make_torch_tensor(PyObject* example, FerruleDevice device, FerruleTensor* tensor) {
  const TensorType type = type_of(example);
  PyObject* empty = device.kind == FERRULE_CPU ? torch.empty_on_cpu : torch.empty_on_cuda;
  if (!type.is_torch || !type.api || empty == python_none) return nullptr;
  FerruleTensor steps = *tensor;
  for (int64_t axis = tensor->rank - 1, dense = 1; axis >= 0; --axis) {
    steps.shape[axis] = dense;
    dense *= max<int64_t>(tensor->shape[axis], 1);
  }
  Reference shape = shape_tuple(*tensor), strides = shape_tuple(steps), made;
  if (shape && strides)
    made.reset(PyObject_CallFunctionObjArgs(empty, (PyObject*)shape, (PyObject*)strides,
                                            PyTuple_GetItem(torch.dtypes, tensor->type - 1),
                                            nullptr));
  dlpack::Tensor view;
  // The function takes no device, and allocates on the one that PyTorch holds to be current.
  if (made && !type.api->view_of_object(made, &view) && same_device(view.device, device)) {
    tensor->data = view.data ? (char*)view.data + view.byte_offset : nullptr;
    return made.release();
  }
  PyErr_Clear();
  return nullptr;
}

extern "C" {

FR_API void fr_set_hooks(PyObject* raise_status, PyObject* export_tensor,
                         PyObject* describe_torch_type) {
  torch_hook = share(describe_torch_type);
  raise_hook = share(raise_status);
  export_hook = share(export_tensor);
}

// (type, shape, address, device kind, device index, stream)
FR_API PyObject* fr_describe_tensor(PyObject* object, const char* name, int will_write) {
  TensorReader reader;
  FerruleTensor tensor;
  if (int status = reader.read(object, name, &tensor, will_write)) return raise(status);
  return Py_BuildValue("iNKiiK", tensor.type, shape_tuple(tensor), tensor.data, reader.device.kind,
                       reader.device.index, reader.stream);
}

FR_API PyObject* fr_make_capsule(PyObject* owner, const FerruleTensor* tensor, FerruleDevice device,
                                 int is_versioned) {
  return is_versioned ? Export<dlpack::Versioned>::capsule(owner, *tensor, device)
                      : Export<dlpack::Managed>::capsule(owner, *tensor, device);
}

}  // extern "C"
}  // namespace fr
