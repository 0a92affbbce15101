// Calls a plugin on Python's tensors, allocating its outputs exactly. It uses only the C ABI.
#include <string.h>

#include "runtime/native/tensors.h"

namespace fr {
namespace {

struct Callee {
  const FerruleLibrary* library;
  const FerruleCreator* creator;
  FerrulePlugin* plugin;
  PyObject *empty, *shrink;  // See `runtime/arrays.py`.
};

int64_t integer_at(const void* address, int type) {
  if (type == FERRULE_INT64) return *(const int64_t*)address;
  int32_t narrow;
  return memcpy(&narrow, address, sizeof narrow), narrow;
}

// Host memory in which the sizes of one call arrive from a GPU.
class Mirrors {
 public:
  explicit Mirrors(FerruleCall& call) : call_(call) {}
  ~Mirrors() {
    // After a failure, a kernel may be about to write to what another call would be given next.
    if (unread_) driver.synchronize_stream(call_.stream);
    for (uint32_t rest = held_; rest; rest &= rest - 1)
      release_fault_slot((FaultSlot*)places_[ctz(rest)]);
  }

  int open(uint32_t size_tensors) {
    for (uint32_t rest = size_tensors; rest; rest &= rest - 1) {
      FaultSlot* word;
      FR_TRY(acquire_fault_slot(&word));
      *(places_[ctz(rest)] = (volatile int64_t*)word) = unwritten;
      unread_ = held_ |= 1u << ctz(rest);
    }
    call_.mirrors = places_;
    return FERRULE_OK;
  }

  // Waits for the stream. A copy takes longer than a small kernel, so it is the last resort.
  int read(uint32_t which, int64_t* sizes) {
    const uint32_t copied = which & ~call_.mirrored;
    for (uint32_t rest = copied; rest; rest &= rest - 1) {
      const FerruleTensor& size = call_.outputs[ctz(rest)];
      FR_TRY(checked(
          driver.copy((void*)places_[ctz(rest)], size.data, type_bytes(size.type), call_.stream),
          "reading a size"));
    }
    FR_TRY(checked(driver.synchronize_stream(call_.stream), "waiting for a size"));
    unread_ &= ~which;
    for (; which; which &= which - 1) {
      const int index = ctz(which);
      const int type = copied >> index & 1 ? call_.outputs[index].type : FERRULE_INT64;
      sizes[index] = integer_at((const void*)places_[index], type);
    }
    return take_python_fault();
  }

 private:
  static constexpr int64_t unwritten = -1;  // No size is negative, so `infer` refuses it.

  FerruleCall& call_;
  volatile int64_t* places_[FERRULE_MAX_TENSORS] = {};
  uint32_t held_ = 0, unread_ = 0;
};

class DirectCall {
 public:
  explicit DirectCall(const Callee& callee)
      : callee_(callee), library_(*callee.library), creator_(*callee.creator) {}
  ~DirectCall() {
    release(nullptr, call_.device, cpu_workspace_);
    if (lent_workspace_) lent_workspace_->deleter(lent_workspace_);
  }

  // `versions` has an entry for each constant input.
  int run(PyObject* inputs, int tactic, PyObject* versions, const FerruleHost* host) {
    FR_TRY(read_inputs(inputs, versions));
    call_.host = host;
    call_.tactic = tactic;
    DeviceScope scope(call_.device);
    FR_TRY(scope.status);
    if (scope.gpu) {
      FR_TRY(take_python_fault());
      FR_TRY(python_fault_slot(scope, &call_.fault));
    }
    FR_TRY(without_gil([&] {
      FR_TRY(infer(nullptr));
      FR_TRY(passed(library_.prepare(callee_.plugin, &call_)));
      return passed(library_.workspace_size(callee_.plugin, call_.device, tactic, inputs_, inputs_,
                                            call_.input_count, &call_.workspace_bytes));
    }));
    FR_TRY(allocate_workspace());
    bool has_dependent_output = false;
    for (int index = 0; index < call_.output_count; ++index) {
      outputs_[index] = inferred_[index].tensor;
      if (inferred_[index].dependent_axes)
        has_dependent_output = true;
      else
        FR_TRY(allocate_output(index));
    }
    if (has_dependent_output) return run_in_halves(scope);
    return without_gil([&] { return enqueue(FERRULE_PHASE_ALL); });
  }

  PyObject* results() {
    if (call_.output_count == 1) return results_[0].release();
    PyObject* tuple = PyTuple_New(call_.output_count);
    for (int index = 0; tuple && index < call_.output_count; ++index)
      PyTuple_SetItem(tuple, index, results_[index].release());
    return tuple;
  }

 private:
  // An exported library has an error text of its own.
  int passed(int status) { return status ? fail(status, "%s", library_.error_text()) : FERRULE_OK; }

  int read_inputs(PyObject* objects, PyObject* versions) {
    const int count = int(PyTuple_Size(objects)), declared = count - int(PyTuple_Size(versions));
    if (count > FERRULE_MAX_TENSORS || declared > creator_.input_count)
      return fail(FERRULE_BAD_ARGUMENT, "%s takes %d inputs, but got %d", creator_.name,
                  creator_.input_count, declared);
    for (int index = 0; index < count; ++index) {
      PyObject* object = PyTuple_GetItem(objects, index);
      const FerruleInputInfo* info = index < declared ? &creator_.inputs[index] : nullptr;
      inputs_[index] = {};
      if (object == python_none) continue;
      bool is_shape = info && info->shape_length;
      if (int status = (is_shape ? shape_reader_ : reader_)
                           .read(object, info ? info->name : "a constant input", &inputs_[index]))
        return fail(status, "%s: %s", creator_.name, error_text());
      if (!info)
        inputs_[index].version = PyLong_AsLongLong(PyTuple_GetItem(versions, index - declared));
      if (!is_shape && example_ == python_none) example_ = object;
    }
    call_.device = reader_.device.kind ? reader_.device : FerruleDevice{FERRULE_CPU, 0};
    call_.stream = reader_.stream;
    has_constant_inputs_ = declared < count;
    call_.inputs = inputs_, call_.input_count = count;
    call_.outputs = outputs_, call_.output_count = creator_.output_count;
    return FERRULE_OK;
  }

  int infer(const int64_t* sizes) {
    return passed(library_.infer(callee_.plugin, inputs_, inputs_, call_.input_count, sizes,
                                 inferred_, nullptr));
  }

  int enqueue(int phase) {
    call_.phase = phase;
    int status;
    // Another thread may have prepared the plugin for other constant inputs since we did.
    while ((status = library_.enqueue(callee_.plugin, &call_)) == FERRULE_NOT_PREPARED &&
           has_constant_inputs_)
      FR_TRY(passed(library_.prepare(callee_.plugin, &call_)));
    return passed(status);
  }

  // From the caller's library, whose allocator knows about streams and graph capture.
  int allocate_like_input(FerruleTensor& tensor, Reference& owner) {
    owner.reset(make_torch_tensor(example_, call_.device, &tensor));
    if (owner) return FERRULE_OK;
    owner.reset(
        PyObject_CallFunction(callee_.empty, "ONi", example_, shape_tuple(tensor), tensor.type));
    if (!owner) return FERRULE_OUT_OF_MEMORY;
    return TensorReader().read(owner, "an output", &tensor);
  }

  int allocate_output(int index) {
    FerruleTensor& output = outputs_[index] = inferred_[index].tensor;
    FR_TRY(allocate_like_input(output, results_[index]));
    if (call_.device.kind == FERRULE_CPU) prefer_huge_pages(output.data, byte_count(output));
    return FERRULE_OK;
  }

  int allocate_workspace() {
    if (!call_.workspace_bytes) return FERRULE_OK;
    if (call_.device.kind == FERRULE_CPU) {
      FR_TRY(allocate(nullptr, call_.device, call_.workspace_bytes, &cpu_workspace_));
      call_.workspace = cpu_workspace_;
      return FERRULE_OK;
    }
    if ((lent_workspace_ = borrow_bytes(example_, call_.device, call_.workspace_bytes))) {
      call_.workspace = lent_workspace_->tensor.data;
      return FERRULE_OK;
    }
    FerruleTensor bytes{nullptr, FERRULE_UINT8, 1, {call_.workspace_bytes}};
    FR_TRY(allocate_like_input(bytes, workspace_));
    call_.workspace = bytes.data;
    return FERRULE_OK;
  }

  int run_in_halves(const DeviceScope& scope) {
    int is_capturing = 0;
    if (scope.gpu && (driver.is_capturing(call_.stream, &is_capturing) || is_capturing))
      return fail(FERRULE_BAD_ARGUMENT,
                  "%s: a CUDA graph cannot hold a call whose output's shape depends on data. Use a "
                  "fixed capacity",
                  creator_.name);
    uint32_t size_tensors = 0;
    for (int index = 0; index < call_.output_count; ++index) {
      sizes_[index] = FERRULE_UNKNOWN;
      size_tensors |= uint32_t(creator_.outputs[index].is_size_tensor != 0) << index;
    }
    Mirrors mirrors(call_);
    if (scope.gpu) FR_TRY(mirrors.open(size_tensors));
    FR_TRY(without_gil([&] {
      FR_TRY(enqueue(FERRULE_PHASE_SIZES));
      return read_sizes(call_.settled, mirrors);
    }));
    const uint32_t unsettled = size_tensors & ~call_.settled;
    for (int index = 0; index < call_.output_count; ++index)
      if (inferred_[index].dependent_axes) FR_TRY(allocate_output(index));
    FR_TRY(without_gil([&] {
      FR_TRY(enqueue(FERRULE_PHASE_DATA));
      return read_sizes(unsettled, mirrors);
    }));
    if (!unsettled) return FERRULE_OK;
    for (int index = 0; index < call_.output_count; ++index) {
      const FerruleTensor& exact = inferred_[index].tensor;
      if (!memcmp(exact.shape, outputs_[index].shape, exact.rank * sizeof(int64_t))) continue;
      results_[index].reset(PyObject_CallFunction(callee_.shrink, "ON", (PyObject*)results_[index],
                                                  shape_tuple(exact)));
      if (!results_[index]) return FERRULE_OUT_OF_MEMORY;
    }
    return FERRULE_OK;
  }

  int read_sizes(uint32_t which, Mirrors& mirrors) {
    if (!which) return FERRULE_OK;
    if (call_.device.kind == FERRULE_CUDA) {
      FR_TRY(mirrors.read(which, sizes_));
    } else {
      for (; which; which &= which - 1)
        sizes_[ctz(which)] = integer_at(outputs_[ctz(which)].data, outputs_[ctz(which)].type);
    }
    return infer(sizes_);
  }

  const Callee& callee_;
  const FerruleLibrary& library_;
  const FerruleCreator& creator_;
  TensorReader reader_, shape_reader_;
  PyObject* example_ = python_none;
  FerruleCall call_{};
  bool has_constant_inputs_ = false;
  FerruleTensor inputs_[FERRULE_MAX_TENSORS], outputs_[FERRULE_MAX_TENSORS];
  FerruleInferred inferred_[FERRULE_MAX_TENSORS];
  int64_t sizes_[FERRULE_MAX_TENSORS];
  Reference results_[FERRULE_MAX_TENSORS], workspace_;
  void* cpu_workspace_ = nullptr;
  dlpack::Versioned* lent_workspace_ = nullptr;
};

// The arguments are the library, creator and plugin as addresses; the inputs; the tactic; the
// versions; the address of what the host lends, or 0.
PyObject* call_plugin(PyObject* hooks, PyObject* const* arguments, Py_ssize_t) {
  Callee callee{(const FerruleLibrary*)PyLong_AsVoidPtr(arguments[0]),
                (const FerruleCreator*)PyLong_AsVoidPtr(arguments[1]),
                (FerrulePlugin*)PyLong_AsVoidPtr(arguments[2]), PyTuple_GetItem(hooks, 0),
                PyTuple_GetItem(hooks, 1)};
  long long tactic = PyLong_AsLongLong(arguments[4]);
  if (tactic < 0 || tactic > highest<int>) {
    PyErr_Clear();
    return raise(fail(FERRULE_BAD_ARGUMENT, "a tactic is an integer from `plugin.tactics(...)`"));
  }
  auto* host = (const FerruleHost*)PyLong_AsVoidPtr(arguments[6]);
  DirectCall call(callee);
  int status = call.run(arguments[3], tactic, arguments[5], host);
  return status ? raise(status) : call.results();
}

}  // namespace

extern "C" FR_API PyObject* fr_make_plugin_caller(PyObject* hooks) {
  static PyMethodDef method{"call_plugin", call_plugin, METH_FASTCALL, nullptr};
  return PyCFunction_NewEx(&method, hooks, nullptr);
}

}  // namespace fr
