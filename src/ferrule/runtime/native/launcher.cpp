// The call path of an Executable: from Python's arguments to the generated host code.
#include <stdlib.h>

#include "launch.h"
#include "tensors.h"

namespace fr {
namespace {

struct Parameter {
  const char* name;
  int type, is_scalar, is_written;
};

struct Launcher {
  // (signature, parameters, the device for a call with no tensors, find_program). It owns the
  // texts.
  PyObject* description;
  const char* signature;
  FerruleDevice default_device;
  PyObject* find_program;
  // By device, the CPU first, and by whether the arguments overlap.
  LoadedProgram programs[1 + max_gpus][2];
  int count;
  Parameter parameters[];
};

template <class T>
bool store(T value, uint64_t* storage) {
  __builtin_memcpy(storage, &value, sizeof value);
  return true;
}

bool read_float(PyObject* object, int type, uint64_t* storage) {
  double value = PyFloat_AsDouble(object);
  if (PyErr_Occurred()) return false;
  return with_type(type, [&](auto zero) { return store(cast<decltype(zero)>(value), storage); });
}

bool read_integer(PyObject* object, int type, uint64_t* storage) {
  Reference integer = PyNumber_Index(object);
  if (!integer && type == FERRULE_BOOL) {  // NumPy's booleans are not integers.
    PyErr_Clear();
    double value = PyFloat_AsDouble(object);
    return (value == 0 || value == 1) && store(value == 1, storage);
  }
  if (!integer) return false;
  int spare_bits = 64 - (type == FERRULE_BOOL ? 1 : type_facts(type).bits);
  if (type_facts(type).kind == TypeKind::int_) {
    *storage = PyLong_AsLongLong(integer);
    return !PyErr_Occurred() && int64_t(*storage << spare_bits) >> spare_bits == int64_t(*storage);
  }
  *storage = PyLong_AsUnsignedLongLong(integer);
  return !PyErr_Occurred() && *storage << spare_bits >> spare_bits == *storage;
}

int read_scalar(PyObject* object, const Parameter& parameter, uint64_t* storage) {
  bool is_float = is_float_type(parameter.type);
  if ((is_float ? read_float : read_integer)(object, parameter.type, storage)) return FERRULE_OK;
  PyErr_Clear();
  Reference shown = PyObject_Repr(object);
  const char* text = shown ? PyUnicode_AsUTF8AndSize(shown, nullptr) : nullptr;
  PyErr_Clear();
  return fail(FERRULE_BAD_ARGUMENT, "`%s` must be %s that fits %s, but is %.60s", parameter.name,
              is_float ? "a number" : "an integer", type_name(parameter.type), text ? text : "not");
}

bool has_overlap(const Launcher& launcher, const FerruleTensor* slots) {
  auto starts_inside = [&](int a, int b) {
    return uint64_t(slots[a].data) - uint64_t(slots[b].data) < uint64_t(byte_count(slots[b]));
  };
  for (int written = 0; written < launcher.count; ++written)
    for (int other = 0; other < launcher.count && launcher.parameters[written].is_written; ++other)
      if (other != written && (starts_inside(written, other) || starts_inside(other, written)))
        return true;
  return false;
}

int call(Launcher& launcher, PyObject* const* arguments, Py_ssize_t count) {
  if (count != launcher.count)
    return fail(FERRULE_BAD_ARGUMENT, "expected %d arguments, but got %ld", launcher.count, count);
  auto* slots = (FerruleTensor*)__builtin_alloca(count * sizeof(FerruleTensor));
  auto* scalars = (uint64_t*)__builtin_alloca(count * sizeof(uint64_t));
  TensorReader reader(IfWatched::ask, launcher.signature);
  for (int index = 0; index < count; ++index) {
    const Parameter& parameter = launcher.parameters[index];
    if (parameter.is_scalar) {
      slots[index] = {&scalars[index], parameter.type};
      FR_TRY(read_scalar(arguments[index], parameter, &scalars[index]));
      continue;
    }
    FR_TRY(reader.read(arguments[index], parameter.name, &slots[index], parameter.is_written));
    if (slots[index].type != parameter.type)
      return fail(FERRULE_BAD_ARGUMENT, "`%s` must be %s, but is %s. Convert it first",
                  parameter.name, type_name(parameter.type), type_name(slots[index].type));
  }

  Frame frame{};
  frame.device = reader.device.kind ? reader.device : launcher.default_device;
  frame.stream = reader.stream;
  frame.slots = slots;
  frame.interrupt = &python_signals;
  DeviceScope scope(frame.device);
  FR_TRY(scope.status);
  bool may_alias = has_overlap(launcher, slots);
  LoadedProgram& loaded = launcher.programs[scope.gpu ? 1 + frame.device.index : 0][may_alias];
  if (!loaded.program) {
    Reference address = PyObject_CallFunction(launcher.find_program, "iii", frame.device.kind,
                                              frame.device.index, may_alias);
    if (!address) return FERRULE_COMPILE_FAILED;
    // Another thread may have got here while this one compiled.
    if (!loaded.program) FR_TRY(load_program((Program*)PyLong_AsVoidPtr(address), scope, &loaded));
  }
  if (scope.gpu) {
    FR_TRY(take_python_fault());
    FR_TRY(python_fault_slot(scope, &frame.fault));
  }
  return reader.finish(without_gil([&] { return run_program(loaded, scope, frame); }));
}

PyObject* call_from_python(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  Launcher& launcher = *(Launcher*)PyCapsule_GetPointer(self, nullptr);
  int status = call(launcher, arguments, count);
  if (status == FERRULE_BAD_ARGUMENT) fail(status, "%s\n  in %s", error_text(), launcher.signature);
  return status ? raise(status) : share(python_none);
}

// The GPU code stays loaded, because a captured graph may still refer to it.
void destroy(PyObject* capsule) {
  auto* launcher = (Launcher*)PyCapsule_GetPointer(capsule, nullptr);
  for (auto& programs : launcher->programs)
    for (LoadedProgram& loaded : programs) free(loaded.kernels);
  Py_DecRef(launcher->description);
  free(launcher);
}

}  // namespace

extern "C" FR_API PyObject* fr_make_launcher(PyObject* description) {
  const char* signature;
  PyObject *parameters, *find_program;
  FerruleDevice device;
  if (!PyArg_ParseTuple(description, "sO(ii)O", &signature, &parameters, &device.kind,
                        &device.index, &find_program))
    return nullptr;
  int count = int(PyTuple_Size(parameters));
  auto* launcher = (Launcher*)calloc(1, sizeof(Launcher) + count * sizeof(Parameter));
  if (!launcher) return PyErr_NoMemory();
  launcher->description = share(description);
  launcher->signature = signature;
  launcher->default_device = device;
  launcher->find_program = find_program;
  launcher->count = count;
  Reference capsule = PyCapsule_New(launcher, nullptr, destroy);
  for (int index = 0; index < count; ++index) {
    Parameter& parameter = launcher->parameters[index];
    if (!PyArg_ParseTuple(PyTuple_GetItem(parameters, index), "sipp", &parameter.name,
                          &parameter.type, &parameter.is_scalar, &parameter.is_written))
      return nullptr;
  }
  static PyMethodDef method{"launch", call_from_python, METH_FASTCALL, nullptr};
  return capsule ? PyCFunction_NewEx(&method, capsule, nullptr) : nullptr;
}

}  // namespace fr
