// Calls a plugin on Python's tensors, allocating its outputs exactly. It uses only the C ABI.
#include <stdlib.h>
#include <string.h>

#include "halves.h"
#include "mirrors.h"
#include "narrowing.h"
#include "runtime/native/tensors.h"
#include "stream_workspace.h"

namespace fr {
namespace {

// What the library said of the last call, for which it is still prepared. Most calls repeat its
// shapes, and need not ask again. Guarded by the GIL.
struct LastCall {
  FerruleDevice device;
  int asked_tactic, tactic, input_count;
  int64_t workspace_bytes;
  const GpuContext* context;
  FerruleTensor inputs[FERRULE_MAX_TENSORS];
  FerruleInferred outputs[FERRULE_MAX_TENSORS];

  bool recall(FerruleCall& call, FerruleInferred* inferred) const {
    if (!same_device(device, call.device) || asked_tactic != call.tactic ||
        input_count != call.input_count ||
        (device.kind == FERRULE_CUDA && context != known_context()))
      return false;
    for (int index = 0; index < input_count; ++index)
      if (inputs[index].type != call.inputs[index].type ||
          !same_shape(inputs[index], call.inputs[index]))
        return false;
    call.tactic = tactic, call.workspace_bytes = workspace_bytes;
    memcpy(inferred, outputs, call.output_count * sizeof *outputs);
    return true;
  }

  void remember(int asked, const FerruleCall& call, const FerruleInferred* inferred) {
    asked_tactic = asked;
    device = call.device, tactic = call.tactic, input_count = call.input_count;
    workspace_bytes = call.workspace_bytes;
    context = device.kind == FERRULE_CUDA ? known_context() : nullptr;
    memcpy(inputs, call.inputs, input_count * sizeof *inputs);
    memcpy(outputs, inferred, call.output_count * sizeof *outputs);
  }
};

struct Callee {
  const FerruleLibrary* library;
  const FerruleCreator* creator;
  FerrulePlugin* plugin;
  uint32_t wanted;    // The outputs that the caller gets. The others are None.
  PyObject* shrink;   // See `runtime/arrays.py`.
  bool* is_in_graph;  // Set once a CUDA graph has captured a call.
  PyObject* divert;   // Owned. It takes over a call that PyTorch may be watching, unless it is None.
  uint32_t changed;   // The in-place inputs.
  LastCall last;
};

class DirectCall {
 public:
  DirectCall(Callee& callee, PyObject* empty)
      : callee_(callee),
        empty_(empty),
        library_(*callee.library),
        creator_(*callee.creator),
        reader_(callee.divert == python_none ? IfWatched::read : IfWatched::stop) {}
  ~DirectCall() { release(nullptr, call_.device, cpu_workspace_); }

  // `versions` has an entry for each constant input.
  int run(PyObject* const* inputs, int count, int tactic, PyObject* versions,
          const FerruleHost* host) {
    FR_TRY(read_inputs(inputs, count, versions));
    call_.host = host;
    call_.extensions = &python_signals.extension;
    call_.tactic = tactic;
    DeviceScope scope(call_.device);
    FR_TRY(scope.status);
    if (scope.gpu) {
      FR_TRY(take_python_fault());
      FR_TRY(python_fault_slot(scope, &call_.fault));
      // The default stream cannot be captured.
      if (call_.stream && may_be_capturing(call_.stream)) *callee_.is_in_graph = true;
    }
    FR_TRY(plan());
    bool has_dependent_output = false;
    uint32_t unseen = 0;
    for (int index = 0; index < call_.output_count; ++index) {
      outputs_[index] = inferred_[index].tensor;
      if (inferred_[index].dependent_axes)
        has_dependent_output = true;
      else if (int input = ferrule_in_place_input(&creator_, index); input >= 0)
        outputs_[index] = inputs_[input], results_[index].reset(share(inputs[input]));
      else if (is_wanted(index))
        FR_TRY(allocate_output(index));
      else
        unseen |= 1u << index;
    }
    FR_TRY(allocate_workspace(unseen));
    if (has_dependent_output) {
      Halves host{*this, Mirrors(call_)};
      return run_in_halves(host, creator_, call_, inferred_);
    }
    return without_gil([&] { return enqueue(FERRULE_PHASE_ALL); });
  }

  bool may_be_watched() const { return reader_.has_stopped; }

  int finish(int status) { return callee_.changed ? reader_.finish(status) : status; }

  PyObject* results() {
    if (call_.output_count == 1) return result(0);
    PyObject* tuple = PyTuple_New(call_.output_count);
    for (int index = 0; tuple && index < call_.output_count; ++index)
      PyTuple_SetItem(tuple, index, result(index));
    return tuple;
  }

 private:
  bool is_wanted(int index) const { return callee_.wanted >> index & 1; }
  PyObject* result(int index) {
    return is_wanted(index) ? results_[index].release() : share(python_none);
  }

  // An exported library has an error text of its own.
  int passed(int status) { return status ? fail(status, "%s", library_.error_text()) : FERRULE_OK; }

  int read_inputs(PyObject* const* objects, int count, PyObject* versions) {
    const int declared = count - int(PyTuple_Size(versions));
    const bool is_variadic = ferrule_is_variadic(&creator_);
    if (count > FERRULE_MAX_TENSORS || (declared > creator_.input_count && !is_variadic))
      return fail(FERRULE_BAD_ARGUMENT, "%s takes %s%d inputs, but got %d", creator_.name,
                  is_variadic ? "at most " : "",
                  is_variadic ? FERRULE_MAX_TENSORS - (count - declared) : creator_.input_count,
                  declared);
    for (int index = 0; index < count; ++index) {
      PyObject* object = objects[index];
      const FerruleInputInfo* info =
          index < declared ? &creator_.inputs[min(index, creator_.input_count - 1)] : nullptr;
      inputs_[index] = {};
      if (object == python_none) continue;
      const bool is_shape = info && info->shape_length;
      const bool is_changed = info && callee_.changed >> index & 1;
      const char* name = info ? info->name : "a constant input";
      TensorReader& reader = is_shape ? shape_reader_ : reader_;
      if (int status = reader.read(object, name, &inputs_[index], is_changed))
        return fail(status, "%s: %s%s", creator_.name, error_text(),
                    is_changed ? ". The plugin changes it in place, so keep what you pass" : "");
      if (!info)
        inputs_[index].version = PyLong_AsLongLong(PyTuple_GetItem(versions, index - declared));
      if (!is_shape && example_ == python_none) example_ = object;
    }
    if (shape_reader_.device.kind == FERRULE_CUDA)
      return fail(FERRULE_BAD_ARGUMENT, "%s: a shape input must be on the CPU", creator_.name);
    call_.device = reader_.device.kind ? reader_.device : FerruleDevice{FERRULE_CPU, 0};
    call_.stream = reader_.stream;
    has_constant_inputs_ = declared < count;
    call_.inputs = inputs_, call_.input_count = count;
    call_.outputs = outputs_, call_.output_count = creator_.output_count;
    return FERRULE_OK;
  }

  // Prepares, and finds the outputs' shapes and the workspace's size.
  int plan() {
    const bool has_shape_inputs = shape_reader_.device.kind;
    const int asked = call_.tactic;
    const bool repeats = !has_shape_inputs && callee_.last.recall(call_, inferred_);
    // Constant inputs may have changed, but only their shapes bear on the tactic.
    if (repeats && !has_constant_inputs_) return FERRULE_OK;
    FR_TRY(without_gil([&] {
      FR_TRY(infer(nullptr));
      if (const Narrowing* narrowing = asked || repeats ? nullptr : Narrowing::of(library_))
        FR_TRY(passed(narrowing->narrow_tactic(callee_.plugin, &call_)));
      FR_TRY(passed(library_.prepare(callee_.plugin, &call_)));
      return passed(library_.workspace_size(callee_.plugin, call_.device, call_.tactic, inputs_,
                                            inputs_, call_.input_count, &call_.workspace_bytes));
    }));
    if (!has_shape_inputs) callee_.last.remember(asked, call_, inferred_);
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
    owner.reset(PyObject_CallFunction(empty_, "ONi", example_, shape_tuple(tensor), tensor.type));
    if (!owner) return FERRULE_OUT_OF_MEMORY;
    return TensorReader().read(owner, "an output", &tensor);
  }

  int allocate_output(int index) {
    FerruleTensor& output = outputs_[index] = inferred_[index].tensor;
    FR_TRY(allocate_like_input(output, results_[index]));
    if (call_.device.kind == FERRULE_CPU) prefer_huge_pages(output.data, byte_count(output));
    return FERRULE_OK;
  }

  // The `unseen` outputs follow it in the same allocation.
  int allocate_workspace(uint32_t unseen) {
    FerruleTensor bytes{nullptr, FERRULE_UINT8, 1, {call_.workspace_bytes}};
    int64_t &total = bytes.shape[0], offsets[FERRULE_MAX_TENSORS];
    for (uint32_t rest = unseen; rest; rest &= rest - 1) {
      const int index = ctz(rest);
      offsets[index] = (total + workspace_alignment - 1) & -workspace_alignment;
      total = offsets[index] + byte_count(outputs_[index]);
    }
    if (!total) return FERRULE_OK;
    if (call_.device.kind == FERRULE_CPU) {
      FR_TRY(allocate(nullptr, call_.device, total, &cpu_workspace_));
      bytes.data = cpu_workspace_;
    } else if (!(bytes.data = stream_workspace_.borrow(call_.device, call_.stream, total))) {
      FR_TRY(allocate_like_input(bytes, workspace_));
    }
    call_.workspace = bytes.data;
    for (uint32_t rest = unseen; rest; rest &= rest - 1)
      outputs_[ctz(rest)].data = (char*)bytes.data + offsets[ctz(rest)];
    return FERRULE_OK;
  }

  struct Halves {
    DirectCall& direct;
    Mirrors mirrors;

    bool is_on_gpu() const { return direct.call_.device.kind == FERRULE_CUDA; }
    int expect_sizes(uint32_t which) { return is_on_gpu() ? mirrors.open(which) : FERRULE_OK; }
    int enqueue(int phase) { return direct.enqueue(phase); }
    int infer(const int64_t* sizes) { return direct.infer(sizes); }
    int allocate(int index, bool) { return direct.allocate_output(index); }

    template <class Function>
    int blocking(Function run) {
      return without_gil(run);
    }

    int read_sizes(uint32_t which, int64_t* sizes) {
      if (is_on_gpu()) {
        FR_TRY(mirrors.read(which, sizes));
        return take_python_fault();
      }
      for (; which; which &= which - 1) {
        const FerruleTensor& size = direct.outputs_[ctz(which)];
        sizes[ctz(which)] = integer_at(size.data, size.type);
      }
      return FERRULE_OK;
    }

    int trim(int index) {
      const FerruleTensor& exact = direct.inferred_[index].tensor;
      if (!direct.is_wanted(index) || same_shape(exact, direct.outputs_[index])) return FERRULE_OK;
      Reference& result = direct.results_[index];
      result.reset(PyObject_CallFunction(direct.callee_.shrink, "ON", (PyObject*)result,
                                         shape_tuple(exact)));
      return result ? FERRULE_OK : FERRULE_OUT_OF_MEMORY;
    }
  };

  Callee& callee_;
  PyObject* empty_;
  const FerruleLibrary& library_;
  const FerruleCreator& creator_;
  TensorReader reader_, shape_reader_;
  PyObject* example_ = python_none;
  FerruleCall call_{};
  bool has_constant_inputs_ = false;
  FerruleTensor inputs_[FERRULE_MAX_TENSORS], outputs_[FERRULE_MAX_TENSORS];
  FerruleInferred inferred_[FERRULE_MAX_TENSORS];
  Reference results_[FERRULE_MAX_TENSORS], workspace_;
  void* cpu_workspace_ = nullptr;
  StreamWorkspace stream_workspace_;
};

// The arguments are the tactic; the versions; the address of what the host lends, or 0; a function
// like `empty_like_library` of `runtime/arrays.py`; and then the inputs.
PyObject* call_plugin(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  long long tactic = PyLong_AsLongLong(arguments[0]);
  if (tactic < 0 || tactic > highest<int>) {
    PyErr_Clear();
    return raise(fail(FERRULE_BAD_ARGUMENT, "a tactic is an integer from `plugin.tactics(...)`"));
  }
  auto* host = (const FerruleHost*)PyLong_AsVoidPtr(arguments[2]);
  Callee& callee = *(Callee*)PyCapsule_GetPointer(self, nullptr);
  DirectCall call(callee, arguments[3]);
  int status = call.run(arguments + 4, int(count - 4), tactic, arguments[1], host);
  if (!call.may_be_watched()) {
    status = call.finish(status);
    return status ? raise(status) : call.results();
  }
  Reference all = PyTuple_New(count);
  if (!all) return nullptr;
  for (int index = 0; index < count; ++index) PyTuple_SetItem(all, index, share(arguments[index]));
  return PyObject_CallFunction(callee.divert, "O", (PyObject*)all);  // A tuple is the arguments.
}

void destroy(PyObject* capsule) {
  auto* callee = (Callee*)PyCapsule_GetPointer(capsule, nullptr);
  Py_DecRef(callee->divert);
  free(callee);
}

}  // namespace

// `description` has the members of a Callee, up to `divert`. They must outlive the result's calls.
extern "C" FR_API PyObject* fr_make_plugin_caller(PyObject* description) {
  auto* callee = (Callee*)calloc(1, sizeof(Callee));
  if (!callee) return PyErr_NoMemory();
  Reference capsule = PyCapsule_New(callee, nullptr, destroy);
  if (!capsule) return free(callee), nullptr;
  PyObject* divert;
  if (!PyArg_ParseTuple(description, "KKKIOKO", &callee->library, &callee->creator, &callee->plugin,
                        &callee->wanted, &callee->shrink, &callee->is_in_graph, &divert))
    return nullptr;
  callee->divert = share(divert);
  for (int output = 0; output < callee->creator->output_count; ++output)
    if (int input = ferrule_in_place_input(callee->creator, output); input >= 0)
      callee->changed |= 1u << input;
  static PyMethodDef method{"call_plugin", call_plugin, METH_FASTCALL, nullptr};
  return PyCFunction_NewEx(&method, capsule, nullptr);
}

}  // namespace fr
