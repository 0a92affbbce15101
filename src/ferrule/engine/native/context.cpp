#include "context.h"

namespace fr::engine {
namespace {

constexpr int non_blocking_stream = 1, untimed_event = 2, portable_and_mapped = 3;
const Handle per_thread_stream = Handle(2);

int in_layer(const Layer& layer, int status) {
  return status ? fail(status, "layer %s: %s", layer.name, layer.library->error_text()) : status;
}

int64_t integer_at(const void* data, int type, int index) {
  return type == FERRULE_INT64 ? ((const int64_t*)data)[index] : ((const int32_t*)data)[index];
}

template <class T>
bool zeroed(T** array, int64_t count) {
  return (*array = (T*)calloc(count + 1, sizeof(T)));
}

}  // namespace

int Context::open() {
  int words = schedule.input_count * FERRULE_MAX_RANK;
  for (int slot = 0; slot < schedule.slot_count; ++slot) words += schedule.slots[slot].is_size;
  if (!zeroed(&live_, schedule.slot_count) || !zeroed(&results_, schedule.output_count) ||
      !zeroed(&may_fault_, schedule.layer_count) || !zeroed(&shapes_, words) ||
      !graphs.reserve(on_gpu_ ? words : 0))
    return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  FR_TRY(allocate(nullptr, schedule.device, schedule.arena_bytes, (void**)&arena_));
  if (on_gpu_) {
    const char* doing = "creating a context";
    FR_TRY(checked(driver.create_stream(&own_stream_, non_blocking_stream), doing));
    FR_TRY(checked(driver.create_event(&last_run_, untimed_event), doing));
    FR_TRY(checked(driver.create_event(&inputs_ready_, untimed_event), doing));
    size_t bytes = size_t(schedule.slot_count) * sizeof(int64_t);
    FR_TRY(
        checked(driver.allocate_host((void**)&pinned_sizes_, bytes, portable_and_mapped), doing));
    FR_TRY(faults.open());
  }
  for (int slot = 0; slot < schedule.slot_count; ++slot) {
    live_[slot].exact = schedule.slots[slot].initial;
    live_[slot].exact.data = home(slot);
  }
  for (int index = 0; index < schedule.layer_count; ++index) {
    const Layer& layer = schedule.layers[index];
    FerruleTensor inputs[FERRULE_MAX_TENSORS];
    gather_inputs(layer, inputs);
    FerruleCall call{schedule.device, own_stream_, layer.tactic};
    call.input_count = layer.input_count;
    call.inputs = inputs;
    call.fault = faults.slot(FaultSlots::run, index);
    call.extensions = extensions_;
    FR_TRY(in_layer(layer, layer.library->prepare(layer.plugin, &call)));
  }
  if (!on_gpu_) return FERRULE_OK;
  FR_TRY(checked(driver.synchronize_stream(own_stream_), "preparing layers"));
  return faults.take(FaultSlots::run);
}

void Context::close_device() {
  graphs.clear();
  if (last_run_) driver.destroy_event(last_run_);
  if (inputs_ready_) driver.destroy_event(inputs_ready_);
  if (own_stream_) driver.destroy_stream(own_stream_);
  if (pinned_sizes_) driver.release_host(pinned_sizes_);
  faults.close();
  release(nullptr, schedule.device, arena_);
}

Context::~Context() {
  free(live_);
  free(results_);
  free(shapes_);
  free(may_fault_);
}

void* Context::home(int index) const {
  const Slot& slot = schedule.slots[index];
  return slot.offset == absent ? slot.initial.data : arena_ + slot.offset;
}

// Puts a layer's output, and the earlier states that it overwrites, in the caller's memory, or for
// null in the arena.
void Context::place(int slot, void* borrowed) {
  for (; slot != absent; slot = schedule.slots[slot].previous) {
    live_[slot].is_borrowed = borrowed;
    live_[slot].exact.data = borrowed ? borrowed : home(slot);
  }
}

bool Context::can_borrow(const FerruleTensor& tensor) const {
  if (!on_gpu_) return true;
  if (run_.is_from_host) return false;
  return !uses_graphs_ || is_captured_ || byte_count(tensor) >= schedule.copy_below_bytes;
}

int Context::check_input(int index, const FerruleTensor* given) {
  const Input& input = schedule.inputs[index];
  const FerruleTensor &tensor = given[index], &declared = schedule.slots[input.slot].initial;
  if (tensor.type != declared.type)
    return fail(FERRULE_BAD_ARGUMENT, "input `%s` must be %s, but is %s. Convert it first",
                input.name, type_name(declared.type), type_name(tensor.type));
  int count = tensor.rank;
  const int64_t* extents = tensor.shape;
  int64_t values[FERRULE_MAX_RANK];
  bool fits = tensor.rank == declared.rank;
  if (input.shape_length) {
    if (!fits || element_count(tensor) != input.shape_length)
      return fail(FERRULE_BAD_ARGUMENT, "input `%s` must have the shape %s, but has %s", input.name,
                  shape_text(declared.shape, declared.rank).text, shape_text(extents, count).text);
    for (count = 0; count < input.shape_length; ++count)
      values[count] = integer_at(tensor.data, tensor.type, count);
    extents = values;
  }
  for (int axis = 0; fits && axis < count; ++axis)
    fits = input.low[axis] <= extents[axis] && extents[axis] <= input.high[axis];
  if (!fits)
    return fail(
        FERRULE_BAD_ARGUMENT,
        "input `%s` has the %s %s, but the profile allows %s. Change it, or build the engine "
        "for a wider range",
        input.name, input.shape_length ? "values" : "shape", shape_text(extents, count).text,
        input.allowed);
  for (int axis = 0; axis < count; ++axis) {
    int other = input.first_input[axis], other_axis = input.first_axis[axis];
    if (input.dimensions[axis] && given[other].shape[other_axis] != extents[axis])
      return fail(FERRULE_BAD_ARGUMENT,
                  "dimension `%s` must have one extent, but is %lld in input `%s` and %lld in `%s`",
                  input.dimensions[axis], (long long)given[other].shape[other_axis],
                  schedule.inputs[other].name, (long long)extents[axis], input.name);
    note_shape(extents[axis]);
  }
  return FERRULE_OK;
}

void Context::note_shape(int64_t word) {
  if (shapes_[shape_words_] != word) inferred_layers_ = min(inferred_layers_, next_layer_);
  shapes_[shape_words_++] = word;
}

// Whether the run waits for the GPU, whatever its kernels are.
bool Context::has_wait() const {
  return run_.is_from_host || run_.stopwatch || schedule.ends_with_wait ||
         segment_end(0) < schedule.layer_count;
}

int Context::start(const Run& run) {
  run_ = run;
  shape_words_ = next_layer_ = 0;
  if (on_gpu_) {
    int capture = 0;
    if (run.stream)
      FR_TRY(checked(driver.is_capturing(run.stream, &capture), "reading the stream"));
    is_captured_ = capture;
    if (capture && has_wait())
      return fail(
          FERRULE_BAD_ARGUMENT,
          "the stream is being captured, but this run must wait for the GPU. Pass tensors on "
          "the GPU, and give data-dependent outputs a fixed capacity");
  }
  for (int index = 0; index < schedule.input_count; ++index) {
    FR_TRY(check_input(index, run.inputs));
    const Input& input = schedule.inputs[index];
    Live& live = live_[input.slot];
    live.exact = run.inputs[index];
    if (input.shape_length) {
      memcpy(live.host_values, live.exact.data, byte_count(live.exact));
      continue;
    }
    live.is_borrowed = can_borrow(live.exact);
    if (!live.is_borrowed) live.exact.data = home(input.slot);
  }
  for (int index = 0; index < schedule.output_count; ++index)
    if (int slot = schedule.outputs[index].slot; live_[slot].is_updated) {
      live_[slot].is_updated = false;
      place(slot, nullptr);
    }
  return infer_segment(0);
}

void Context::update_in_place(int index) {
  const Output& output = schedule.outputs[index];
  // Otherwise the new state is made in the arena, and `finish` copies it over the old.
  if (!output.is_shared || (on_gpu_ && run_.is_from_host)) return;
  void* data = run_.inputs[output.updates].data;
  place(schedule.inputs[output.updates].slot, data);
  place(output.slot, data);
  live_[output.slot].is_updated = true;
}

void Context::bind_output(int index, void* data) {
  results_[index] = data;
  const Output& output = schedule.outputs[index];
  const Live& live = live_[output.slot];
  if (output.is_direct && !live.is_updated)
    place(output.slot, can_borrow(live.exact) ? data : nullptr);
}

int Context::segment_end(int first) const {
  int end = min(first + 1, schedule.layer_count);
  while (end < schedule.layer_count && !schedule.layers[end].waits) ++end;
  return end;
}

void Context::gather_inputs(const Layer& layer, FerruleTensor* inputs) const {
  for (int index = 0; index < layer.input_count; ++index) {
    int slot = layer.inputs[index];
    inputs[index] = slot == absent ? FerruleTensor{} : live_[slot].exact;
    if (slot == absent || !(layer.shape_inputs >> index & 1)) continue;
    const void* constant = schedule.slots[slot].host_values;
    inputs[index].data = (void*)(constant ? constant : live_[slot].host_values);
  }
}

// Without `sizes` it sets the outputs' bounds, and with them their exact shapes.
int Context::infer(const Layer& layer, const int64_t* sizes) {
  FerruleTensor inputs[FERRULE_MAX_TENSORS];
  FerruleInferred outputs[FERRULE_MAX_TENSORS];
  gather_inputs(layer, inputs);
  FR_TRY(in_layer(layer, layer.library->infer(layer.plugin, inputs, inputs, layer.input_count,
                                              sizes, outputs, nullptr)));
  for (int index = 0; index < layer.output_count; ++index) {
    const FerruleTensor& found = outputs[index].tensor;
    const Slot& slot = schedule.slots[layer.outputs[index]];
    int64_t bytes = byte_count(found);
    if (found.type != slot.initial.type || found.rank != slot.initial.rank || bytes < 0 ||
        bytes > slot.capacity)
      return fail(FERRULE_OVERFLOW,
                  "layer %s: output %d has the shape %s, beyond what its plugin said "
                  "when the engine was built",
                  layer.name, index, shape_text(found.shape, found.rank).text);
    Live& live = live_[layer.outputs[index]];
    memcpy(live.exact.shape, found.shape, sizeof found.shape);
    if (sizes) continue;
    live.bound = found;
    live.upper = outputs[index].upper;
  }
  return FERRULE_OK;
}

int Context::infer_segment(int first) {
  if (inferred_layers_ > first) return FERRULE_OK;
  int end = segment_end(first);
  for (int index = first; index < end; ++index) FR_TRY(infer(schedule.layers[index], nullptr));
  inferred_layers_ = end;
  return FERRULE_OK;
}

int Context::read_sizes(int first, int end) {
  for (int index = first; on_gpu_ && index < end; ++index) {
    const Layer& layer = schedule.layers[index];
    for (int each = 0; each < layer.output_count; ++each)
      if (int slot = layer.outputs[each]; schedule.slots[slot].is_size)
        FR_TRY(copy(&pinned_sizes_[slot], live_[slot].exact));
  }
  FR_TRY(wait());
  for (int index = first; index < end; ++index) {
    const Layer& layer = schedule.layers[index];
    int64_t sizes[FERRULE_MAX_TENSORS];
    bool has_sizes = false;
    for (int each = 0; each < layer.output_count; ++each) {
      int slot = layer.outputs[each];
      sizes[each] = FERRULE_UNKNOWN;
      if (!schedule.slots[slot].is_size) continue;
      Live& live = live_[slot];
      memcpy(live.host_values, on_gpu_ ? &pinned_sizes_[slot] : live.exact.data,
             type_bytes(live.exact.type));
      int64_t size = sizes[each] = integer_at(live.host_values, live.exact.type, 0);
      if (size < 0 || size > live.upper)
        return fail(FERRULE_OVERFLOW,
                    "layer %s: output %d is the size %lld, outside its bounds of 0 to %lld",
                    layer.name, each, (long long)size, (long long)live.upper);
      note_shape(size);
      has_sizes = true;
    }
    if (has_sizes) FR_TRY(infer(layer, sizes));
  }
  return FERRULE_OK;
}

int Context::enqueue(int index, Handle stream) {
  const Layer& layer = schedule.layers[index];
  FerruleTensor inputs[FERRULE_MAX_TENSORS], outputs[FERRULE_MAX_TENSORS];
  gather_inputs(layer, inputs);
  for (int each = 0; each < layer.output_count; ++each) {
    const Live& live = live_[layer.outputs[each]];
    outputs[each] = live.bound;
    outputs[each].data = live.exact.data;
  }
  FerruleCall call{schedule.device, stream, layer.tactic, FERRULE_PHASE_ALL};
  call.input_count = layer.input_count;
  call.output_count = layer.output_count;
  call.inputs = inputs;
  call.outputs = outputs;
  call.workspace = arena_ + layer.workspace_offset;
  call.workspace_bytes = layer.workspace_bytes;
  call.fault = faults.slot(is_captured_ ? FaultSlots::callers_graph : FaultSlots::run, index);
  // A library that does not know this extension leaves it at 1.
  FerruleFaultWatch watch{{FERRULE_EXTENSION_FAULT_WATCH, extensions_}, 1};
  call.extensions = on_gpu_ ? &watch.extension : extensions_;
  int status = layer.library->enqueue(layer.plugin, &call);
  may_fault_[index] |= on_gpu_ && watch.may_fault;
  return in_layer(layer, status);
}

// A layer that can overwrite an input is timed doing so, and each sample starts from the same
// state.
int Context::time_layer(int index) {
  const Layer& layer = schedule.layers[index];
  struct State {
    Live* input;
    void* address;
    FerruleTensor saved;
    void* place;
  } states[FERRULE_MAX_TENSORS];
  int count = 0, status = FERRULE_OK;
  for (int each = 0; !status && each < layer.output_count; ++each) {
    if (layer.overwrites[each] == absent) continue;
    Live& input = live_[layer.inputs[layer.overwrites[each]]];
    if (!byte_count(input.exact)) continue;
    State state{&input, input.exact.data, input.exact, live_[layer.outputs[each]].exact.data};
    if ((status = allocate(nullptr, schedule.device, byte_count(input.exact), &state.saved.data)))
      break;
    states[count++] = state;
    status = copy(state.saved.data, input.exact);
    input.exact.data = state.place;
  }
  auto restore = [&] {
    for (int each = 0; each < count; ++each) FR_TRY(copy(states[each].place, states[each].saved));
    return int(FERRULE_OK);
  };
  auto work = [&] { return enqueue(index, run_.stream); };
  if (!status) status = run_.stopwatch->measure(index, run_.stream, restore, work);
  for (int each = 0; each < count; ++each) {
    states[each].input->exact.data = states[each].address;
    release(nullptr, schedule.device, states[each].saved.data);
  }
  return status;
}

bool Context::touches_borrowed(const Layer& layer) const {
  for (int index = 0; index < layer.input_count; ++index)
    if (layer.inputs[index] != absent && live_[layer.inputs[index]].is_borrowed) return true;
  for (int index = 0; index < layer.output_count; ++index)
    if (live_[layer.outputs[index]].is_borrowed) return true;
  return false;
}

int Context::launch(int first, int end) {
  bool may_replay = on_gpu_ && uses_graphs_ && !is_captured_;
  for (int stop; first < end; first = stop) {
    stop = first + 1;
    if (run_.stopwatch) {
      FR_TRY(time_layer(first));
    } else if (!may_replay || touches_borrowed(schedule.layers[first])) {
      FR_TRY(enqueue(first, run_.stream));
    } else {
      while (stop < end && !touches_borrowed(schedule.layers[stop])) ++stop;
      auto enqueue_all = [&](Handle stream) {
        for (int index = first; index < stop; ++index) FR_TRY(enqueue(index, stream));
        return int(FERRULE_OK);
      };
      FR_TRY(
          graphs.launch(first, stop, shapes_, shape_words_, run_.stream, own_stream_, enqueue_all));
    }
  }
  return FERRULE_OK;
}

int Context::order_streams() {
  if (!on_gpu_ || is_captured_) return FERRULE_OK;
  const char* doing = "ordering streams";
  // The last run may still be using the arena.
  if (run_.stream != last_stream_ || run_.stream == per_thread_stream)
    FR_TRY(checked(driver.wait_for_event(run_.stream, last_run_, 0), doing));
  last_stream_ = run_.stream;
  if (run_.is_from_host || run_.inputs_stream == run_.stream) return FERRULE_OK;
  FR_TRY(checked(driver.record_event(inputs_ready_, run_.inputs_stream), doing));
  return checked(driver.wait_for_event(run_.stream, inputs_ready_, 0), doing);
}

int Context::copy(void* to, const FerruleTensor& from) {
  int64_t bytes = byte_count(from);
  if (!bytes || to == from.data) return FERRULE_OK;
  if (on_gpu_) return checked(driver.copy(to, from.data, bytes, run_.stream), "copying a tensor");
  memcpy(to, from.data, bytes);
  return FERRULE_OK;
}

int Context::run_segments() {
  for (int index = 0; index < schedule.input_count; ++index)
    FR_TRY(copy(live_[schedule.inputs[index].slot].exact.data, run_.inputs[index]));
  while (next_layer_ < schedule.layer_count) {
    int first = next_layer_;
    FR_TRY(infer_segment(first));
    next_layer_ = segment_end(first);
    int status = launch(first, next_layer_);
    for (int index = first; !is_captured_ && index < next_layer_; ++index)
      is_unwatched_ |= may_fault_[index];
    FR_TRY(status);
    if (next_layer_ < schedule.layer_count || schedule.ends_with_wait)
      FR_TRY(read_sizes(first, next_layer_));
  }
  return FERRULE_OK;
}

int Context::execute() {
  // With the caller's tensors in host memory, only this context's own work needs ordering.
  if (run_.is_from_host && !run_.stream) run_.stream = own_stream_;
  FR_TRY(order_streams());
  int status = run_segments();
  return status ? mark_end(status) : status;
}

int Context::finish() {
  int status = FERRULE_OK;
  // New states go last, since another output may be the very input that one of them replaces.
  for (int is_state = 0; is_state < 2; ++is_state)
    for (int index = 0; !status && index < schedule.output_count; ++index)
      if ((schedule.outputs[index].updates != absent) == is_state)
        status = copy(results_[index], output(index));
  return mark_end(status);
}

int Context::mark_end(int status) {
  if (!on_gpu_ || is_captured_) return status;
  int result = driver.record_event(last_run_, run_.stream);
  if (!status) status = checked(result, "ending a run");
  bool answers_for_faults = is_unwatched_ && (waits_for_faults_ || has_wait());
  if (!answers_for_faults && (status || !run_.is_from_host)) return status;
  // A kernel's failure comes first, since it may be the cause of the other.
  int fault = wait();
  return fault ? fault : status;
}

int Context::wait() {
  if (!on_gpu_) return FERRULE_OK;
  ++waits;
  FR_TRY(checked(driver.synchronize_stream(run_.stream), "waiting for the GPU"));
  is_unwatched_ = false;
  return faults.take(FaultSlots::run);
}

int Context::settle() {
  if (!last_run_) return FERRULE_OK;
  FR_TRY(checked(driver.synchronize_event(last_run_), "waiting for the GPU"));
  is_unwatched_ = false;
  return FERRULE_OK;
}

int Context::synchronize() {
  FR_TRY(settle());
  return waits_for_faults_ ? faults.take(FaultSlots::callers_graph) : FERRULE_OK;
}

}  // namespace fr::engine
