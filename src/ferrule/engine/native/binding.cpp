// A context as Python sees it: tensors in, tensors out, and the GIL released in between.
#include "context.h"
#include "runtime/native/tensors.h"

namespace fr::engine {
namespace {

struct Bound {
  Context context;
  // allocate(like, shape, type) makes a result. trim(buffer, shape) views the start of a buffer.
  // log(text) reports a failure that belongs to no run in progress.
  PyObject *allocate, *trim, *log;
  FerruleTensor *inputs, *buffers;
  GpuContext* gpu_context;  // Null on the CPU.
  LongMutex mutex;

  static void* operator new(size_t bytes) noexcept { return malloc(bytes); }
  static void operator delete(void* memory) { free(memory); }
};

// Threads that share a context take turns. None waits with the GIL, which the other may need.
class Turn {
 public:
  explicit Turn(Bound& bound) : mutex_(bound.mutex) {
    if (!mutex_.try_lock()) status = without_gil([&] { return mutex_.lock(&python_signals); });
    if (!status && mutex_.take_abandoned()) bound.context.forget_shapes();
  }
  ~Turn() {
    if (!status) mutex_.unlock();
  }

  int status = FERRULE_OK;

 private:
  LongMutex& mutex_;
};

// False if logging has raised.
bool log_stray_faults(Bound& bound) {
  while (bound.context.faults.take_stray())
    if (!Reference(PyObject_CallFunction(bound.log, "y", error_text()))) return false;
  return true;
}

bool overlap(const FerruleTensor& a, const FerruleTensor& b) {
  auto starts_inside = [](const FerruleTensor& one, const FerruleTensor& other) {
    return byte_count(one) &&
           uint64_t(one.data) - uint64_t(other.data) < uint64_t(byte_count(other));
  };
  return starts_inside(a, b) || starts_inside(b, a);
}

class Call {
 public:
  Call(Bound& bound, PyObject* buffers, PyObject* results)
      : bound_(bound),
        context_(bound.context),
        schedule_(context_.schedule),
        buffers_(buffers),
        results_(results) {}

  int run(PyObject* inputs, PyObject* stream, Stopwatch* stopwatch) {
    FR_TRY(read_inputs(inputs));
    FR_TRY(read_buffers());
    return reader_.finish(run_bound(stream, stopwatch));
  }

 private:
  int run_bound(PyObject* stream, Stopwatch* stopwatch) {
    bool is_from_host = reader_.device.kind != FERRULE_CUDA;
    if (!is_from_host && !same_device(reader_.device, schedule_.device))
      return fail(FERRULE_BAD_ARGUMENT,
                  "the engine is on %s, but the tensors are on %s. Move them, or build or load the "
                  "engine with that device",
                  device_text(schedule_.device).text, device_text(reader_.device).text);
    Handle chosen = stream == python_none ? reader_.stream : PyLong_AsVoidPtr(stream);
    if (PyErr_Occurred()) return FERRULE_BAD_ARGUMENT;
    FR_TRY(context_.start({bound_.inputs, is_from_host, chosen, reader_.stream, stopwatch}));
    if (context_.must_settle()) FR_TRY(without_gil([&] { return context_.settle(); }));
    if (!log_stray_faults(bound_)) return FERRULE_INTERRUPTED;
    for (int index = 0; index < schedule_.output_count; ++index)
      if (is_in_place(index)) context_.update_in_place(index);
    bool has_late_outputs = false;
    for (int index = 0; index < schedule_.output_count; ++index) {
      has_late_outputs |= !schedule_.outputs[index].is_early;
      if (schedule_.outputs[index].is_early) FR_TRY(bind_output(index));
    }
    if (!has_late_outputs) return without_gil([&] { return execute_and_finish(); });
    FR_TRY(without_gil([&] { return context_.execute(); }));
    int status = FERRULE_OK;
    for (int index = 0; !status && index < schedule_.output_count; ++index)
      if (!schedule_.outputs[index].is_early) status = bind_output(index);
    return status ? context_.mark_end(status) : without_gil([&] { return context_.finish(); });
  }

  int execute_and_finish() {
    FR_TRY(context_.execute());
    return context_.finish();
  }

  int read_inputs(PyObject* objects) {
    for (int index = 0; index < schedule_.input_count; ++index) {
      const Input& input = schedule_.inputs[index];
      PyObject* object = PyTuple_GetItem(objects, index);
      FR_TRY((input.shape_length ? shape_reader_ : reader_)
                 .read(object, input.name, &bound_.inputs[index]));
      if (shape_reader_.device.kind == FERRULE_CUDA)
        return fail(FERRULE_BAD_ARGUMENT, "input `%s` is read as a shape, so it must be on the CPU",
                    input.name);
      if (like_ == python_none && !input.shape_length) like_ = object;
    }
    return FERRULE_OK;
  }

  PyObject* buffer(int index) const {
    return buffers_ == python_none ? python_none : PyTuple_GetItem(buffers_, index);
  }

  // Whether the output's buffer is the input whose new state it is.
  bool is_in_place(int index) const {
    int input = schedule_.outputs[index].updates;
    if (input == absent || buffer(index) == python_none) return false;
    const FerruleTensor &given = bound_.buffers[index], &old = bound_.inputs[input];
    return byte_count(old) && given.data == old.data && given.type == old.type &&
           same_shape(given, old);
  }

  int read_buffers() {
    for (int index = 0; index < schedule_.output_count; ++index) {
      if (buffer(index) == python_none) continue;
      const char* name = schedule_.outputs[index].name;
      FerruleTensor& tensor = bound_.buffers[index];
      FR_TRY(reader_.read(buffer(index), name, &tensor, true));
      if (like_ == python_none) like_ = buffer(index);
      const char* other = nullptr;
      int updated = is_in_place(index) ? schedule_.outputs[index].updates : absent;
      for (int each = 0; each < schedule_.input_count; ++each)
        if (each != updated && overlap(tensor, bound_.inputs[each]))
          other = schedule_.inputs[each].name;
      for (int each = 0; each < index; ++each)
        if (buffer(each) != python_none && overlap(tensor, bound_.buffers[each]))
          other = schedule_.outputs[each].name;
      if (other && updated != absent)
        return fail(FERRULE_BAD_ARGUMENT,
                    "input `%s` is to be updated in place, but it overlaps `%s`. Give each memory "
                    "of its own",
                    schedule_.inputs[updated].name, other);
      if (other)
        return fail(FERRULE_BAD_ARGUMENT,
                    "the buffer for output `%s` overlaps `%s`. Give it memory of its own", name,
                    other);
    }
    return FERRULE_OK;
  }

  int bind_output(int index) {
    const Output& output = schedule_.outputs[index];
    const FerruleTensor& wanted = context_.output(index);
    FerruleTensor& found = bound_.buffers[index];
    Reference result;
    if (buffer(index) == python_none) {
      result.reset(
          PyObject_CallFunction(bound_.allocate, "ONi", like_, shape_tuple(wanted), wanted.type));
      if (!result) return FERRULE_OUT_OF_MEMORY;
      FR_TRY(reader_.read(result, output.name, &found, true));
    } else {
      bool is_exact = same_shape(found, wanted);
      bool has_room = output.is_dependent && element_count(found) >= element_count(wanted);
      if (found.type != wanted.type || !(is_exact || has_room))
        return fail(FERRULE_BAD_ARGUMENT,
                    "the buffer for output `%s` must be %s %s%s, but is %s %s", output.name,
                    type_name(wanted.type), shape_text(wanted.shape, wanted.rank).text,
                    output.is_dependent ? " or larger" : "", type_name(found.type),
                    shape_text(found.shape, found.rank).text);
      result.reset(
          is_exact ? share(buffer(index))
                   : PyObject_CallFunction(bound_.trim, "ON", buffer(index), shape_tuple(wanted)));
      if (!result) return FERRULE_BAD_ARGUMENT;
    }
    PyTuple_SetItem(results_, index, result.release());
    context_.bind_output(index, found.data);
    return FERRULE_OK;
  }

  Bound& bound_;
  Context& context_;
  const Schedule& schedule_;
  PyObject *buffers_, *results_, *like_ = python_none;
  TensorReader reader_{IfWatched::ask, "the engine"}, shape_reader_{IfWatched::ask, "the engine"};
};

// (inputs, buffers or None, stream or None), and to time the layers, (samples, address of doubles).
// It does nothing and gives None if the current CUDA context is not its own.
PyObject* run(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  Bound& bound = *(Bound*)PyCapsule_GetPointer(self, nullptr);
  const Schedule& schedule = bound.context.schedule;
  Reference results = PyTuple_New(schedule.output_count);
  if (!results) return nullptr;
  Turn turn(bound);
  if (turn.status) return raise(turn.status);
  DeviceScope scope(schedule.device);
  if (scope.status) return raise(scope.status);
  if (scope.gpu && scope.context_id != bound.gpu_context->id) return share(python_none);
  bool is_timed = count == 5;
  Stopwatch stopwatch(schedule.device, is_timed ? int(PyLong_AsLongLong(arguments[3])) : 0,
                      is_timed ? (double*)PyLong_AsVoidPtr(arguments[4]) : nullptr);
  int status = Call(bound, arguments[1], results)
                   .run(arguments[0], arguments[2], is_timed ? &stopwatch : nullptr);
  return status ? raise(status) : results.release();
}

// Waits for the last run, and gives the numbers of captures, replays and waits so far.
PyObject* synchronize(PyObject* self, PyObject* const*, Py_ssize_t) {
  Bound& bound = *(Bound*)PyCapsule_GetPointer(self, nullptr);
  Context& context = bound.context;
  Turn turn(bound);
  if (turn.status) return raise(turn.status);
  if (int status = bound.gpu_context ? start_driver() : FERRULE_OK) return raise(status);
  // A destroyed CUDA context has no work left.
  if (DeviceScope scope(bound.gpu_context); !scope.status) {
    if (int status = without_gil([&] { return context.synchronize(); })) return raise(status);
    if (!log_stray_faults(bound)) return nullptr;
  }
  return Py_BuildValue("LLL", context.graphs.captures, context.graphs.replays, context.waits);
}

void destroy(PyObject* capsule) {
  Bound* bound = (Bound*)PyCapsule_GetPointer(capsule, nullptr);
  // What is on the GPU may have died with its context, or belong to the parent of a fork.
  if (DeviceScope scope(bound->gpu_context); !scope.status) {
    OutsideCapture relaxed(scope);
    bound->context.settle();
    PyObject *kind, *error, *traceback;  // An exception may be on its way.
    PyErr_Fetch(&kind, &error, &traceback);
    log_stray_faults(*bound);
    PyErr_Restore(kind, error, traceback);
    bound->context.close_device();
  }
  Reference description = (PyObject*)PyCapsule_GetContext(capsule);
  free(bound->inputs);
  delete bound;
}

}  // namespace

// `description` is (the Schedule's address, the two Options, allocate, trim, log, all that the
// Schedule points to). The result is the functions (run, synchronize), which own the context.
extern "C" FR_API PyObject* fr_make_context(PyObject* description) {
  const Schedule* schedule;
  int uses_graphs, waits_for_faults;
  PyObject *allocate, *trim, *log, *owner;
  if (!PyArg_ParseTuple(description, "KppOOOO", &schedule, &uses_graphs, &waits_for_faults,
                        &allocate, &trim, &log, &owner))
    return nullptr;
  DeviceScope scope(schedule->device);
  GpuContext* gpu_context;
  if (int status = scope.context(&gpu_context)) return raise(status);
  auto* tensors =
      (FerruleTensor*)calloc(schedule->input_count + schedule->output_count, sizeof(FerruleTensor));
  Options options{bool(uses_graphs), bool(waits_for_faults)};
  Bound* bound = tensors ? new Bound{{*schedule, options, &python_signals.extension},
                                     allocate,
                                     trim,
                                     log,
                                     tensors,
                                     tensors + schedule->input_count,
                                     gpu_context}
                         : nullptr;
  if (!bound) return free(tensors), PyErr_NoMemory();
  Reference capsule = PyCapsule_New(bound, nullptr, destroy);
  if (!capsule) return nullptr;
  PyCapsule_SetContext(capsule, share(description));
  OutsideCapture relaxed(scope);
  if (int status = without_gil([&] { return bound->context.open(); })) return raise(status);
  static PyMethodDef methods[]{{"run", run, METH_FASTCALL, nullptr},
                               {"synchronize", synchronize, METH_FASTCALL, nullptr}};
  return Py_BuildValue("NN", PyCFunction_NewEx(&methods[0], capsule, nullptr),
                       PyCFunction_NewEx(&methods[1], capsule, nullptr));
}

}  // namespace fr::engine
