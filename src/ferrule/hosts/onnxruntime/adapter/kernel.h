// One node of a session, and one run of it.
#pragma once

#include <atomic>

#include "attributes.h"
#include "plugins/native/halves.h"

namespace fr::ort {

// Lends the session's threads. Without a context, as while a session loads, there are none.
inline FerruleHost lend_threads(KernelContext* context) {
  FerruleHost host{};
  host.pool = context;
  host.parallel_for = [](void* pool, int64_t count, void (*task)(void*, int64_t), void* data) {
    struct Job {
      void (*task)(void*, int64_t);
      void* data;
    } job{task, data};
    auto run = [](void* job, size_t index) { ((Job*)job)->task(((Job*)job)->data, index); };
    if (pool && succeeds(KernelContext_ParallelFor((KernelContext*)pool, run, count, 0, &job)))
      return;
    for (int64_t index = 0; index < count; ++index) task(data, index);
  };
  return host;
}

struct Kernel {
  // Bit i of `host_inputs` says that ONNX Runtime keeps input i in host memory.
  Kernel(const Creators& creators, int device_kind, uint32_t host_inputs, const KernelInfo* info)
      : attributes(info),
        creator(attributes.choose(creators)),
        allocator(get<Allocator*>(KernelInfoGetAllocator, info, provider_memory)),
        device{device_kind, 0},
        tactic(attributes.tactic()),
        input_count(int(get<size_t>(KernelInfo_GetInputCount, info))) {
    if (device_kind == FERRULE_CUDA)
      device.index = get<int>(MemoryInfoGetId, allocator->info(allocator.get()));
    check(check_exported_for(device));
    const std::string constants = attributes.text(FERRULE_CONSTANT_INPUTS, "");
    plugin = attributes.create(creator, constants);
    declared_inputs = max(input_count - count_names(constants), 0);
    read_outputs(info);
    FerruleTensor inputs[FERRULE_MAX_TENSORS];
    for (int index = 0; index < input_count; ++index) {
      inputs[index] = expected_input(info, index);
      bool is_shape =
          index < min(declared_inputs, creator.input_count) && creator.inputs[index].shape_length;
      if (device_kind == FERRULE_CUDA && inputs[index].type &&
          is_shape != (host_inputs >> index & 1))
        check(fail(FERRULE_UNSUPPORTED,
                   "%s: input %d stands where a shape input can. Write an empty name for each "
                   "input that is left out, and export one version of the plugin",
                   creator.name, index));
    }
    if (has_fixed_constants) prepare_early(inputs);
  }

  KernelAttributes attributes;
  const FerruleCreator& creator;
  Owned<Allocator> allocator;
  Owned<FerrulePlugin> plugin;
  FerruleDevice device;
  int tactic, input_count, declared_inputs;
  bool has_fixed_constants = true;
  int output_types[FERRULE_MAX_TENSORS] = {};  // As the graph has them; absent when left out.

 private:
  // Absent for an input or output that the node leaves out.
  template <class Function>
  static FerruleTensor declaration(Function function, const KernelInfo* info, int index) {
    TypeInfo* type = nullptr;
    if (!succeeds(function(info, index, &type))) return {};
    Owned<TypeInfo> owner(type);
    const ShapeInfo* shape = get<const ShapeInfo*>(CastTypeInfoToTensorInfo, type);
    if (!shape) check(fail(FERRULE_BAD_ARGUMENT, "plugins take and give only tensors"));
    return describe(shape);
  }

  void read_outputs(const KernelInfo* info) {
    const int count = int(get<size_t>(KernelInfo_GetOutputCount, info));
    if (count > creator.output_count)
      check(fail(FERRULE_BAD_ARGUMENT, "%s has %d outputs, but the node has %d", creator.name,
                 creator.output_count, count));
    for (int index = 0; index < count; ++index)
      output_types[index] = declaration(KernelInfo_GetOutputTypeInfo, info, index).type;
  }

  FerruleTensor expected_input(const KernelInfo* info, int index) {
    if (index >= declared_inputs) {
      int is_constant = 0;
      const Value* value = nullptr;
      require(KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value));
      if (is_constant) return view(value);
      has_fixed_constants = false;
    }
    FerruleTensor tensor = declaration(KernelInfo_GetInputTypeInfo, info, index);
    for (int64_t& extent : tensor.shape) extent = max<int64_t>(extent, 0);
    return tensor;
  }

  // Spares the first run the work. An unknown rank arrives as 0, and then that run has to do it.
  void prepare_early(const FerruleTensor* inputs) {
    const FerruleHost host = lend_threads(nullptr);
    FerruleCall call{device};
    call.inputs = inputs, call.input_count = input_count, call.host = &host, call.tactic = tactic;
    const int status = ferrule_library()->prepare(plugin.get(), &call);
    auto is_doubtful = [](const FerruleTensor& input) { return input.type && !input.rank; };
    if (status != FERRULE_BAD_ARGUMENT || std::none_of(inputs, inputs + input_count, is_doubtful))
      check(status);
  }
};

class Run {
 public:
  Run(const Kernel& kernel, KernelContext* context)
      : kernel_(kernel),
        context_(context),
        plugin_(kernel.plugin.get()),
        host_(lend_threads(context)),
        scope_(kernel.device) {}
  ~Run() {
    while (scratch_count_)
      kernel_.allocator->release(kernel_.allocator.get(), scratch_[--scratch_count_]);
  }

  void compute() {
    check(scope_.status);
    call_.device = kernel_.device, call_.host = &host_, call_.tactic = kernel_.tactic;
    call_.inputs = inputs_, call_.input_count = kernel_.input_count;
    call_.outputs = outputs_, call_.output_count = kernel_.creator.output_count;
    if (scope_.gpu) {
      call_.stream = get<void*>(KernelContext_GetGPUComputeStream, context_);
      check(library_.take_fault(plugin_));  // Of an earlier run.
    }
    read_inputs();
    check(infer(nullptr));
    check(library_.prepare(plugin_, &call_));
    check(library_.workspace_size(plugin_, call_.device, call_.tactic, inputs_, inputs_,
                                  call_.input_count, &call_.workspace_bytes));
    call_.workspace = scratch(call_.workspace_bytes);
    bool has_dependent_output = false;
    for (int index = 0; index < call_.output_count; ++index) {
      outputs_[index] = inferred_[index].tensor;
      check_type(index);
      if (inferred_[index].dependent_axes)
        has_dependent_output = true;
      else
        outputs_[index].data = output_memory(index);
    }
    if (Halves host{*this}; has_dependent_output)
      check(run_in_halves(host, kernel_.creator, call_, inferred_));
    else
      check(enqueue(FERRULE_PHASE_ALL));
    // What a clone has prepared goes with it, so its kernels must have finished.
    if (clone_) wait();
  }

 private:
  void read_inputs() {
    for (int index = 0; index < call_.input_count; ++index) {
      const Value* value = get<const Value*>(KernelContext_GetInput, context_, index);
      inputs_[index] = value ? view(value) : FerruleTensor{};
    }
    if (kernel_.has_fixed_constants) return;
    // Arrays that the graph computes may differ in each run, and runs may overlap.
    static std::atomic<uint64_t> versions;
    for (int index = kernel_.declared_inputs; index < call_.input_count; ++index)
      inputs_[index].version = ++versions;
    check(library_.clone(kernel_.plugin.get(), nullptr, 0, &plugin_));
    clone_.reset(plugin_);
  }

  int infer(const int64_t* sizes) {
    return library_.infer(plugin_, inputs_, inputs_, call_.input_count, sizes, inferred_, nullptr);
  }

  int enqueue(int phase) {
    call_.phase = phase;
    return library_.enqueue(plugin_, &call_);
  }

  void check_type(int index) const {
    const int expected = kernel_.output_types[index], type = outputs_[index].type;
    if (expected && expected != type)
      check(fail(FERRULE_BAD_ARGUMENT,
                 "%s: `%s` is %s, but ONNX Runtime could not infer that and took it for %s. Export "
                 "the library with --model, or declare the ranks of the node's inputs",
                 kernel_.creator.name, kernel_.creator.outputs[index].name, type_name(type),
                 type_name(expected)));
  }

  // From the session's arena. On a GPU it is reused only in the stream's order.
  void* scratch(int64_t bytes) {
    if (!bytes) return nullptr;
    constexpr uintptr_t alignment = 256;
    Allocator* allocator = kernel_.allocator.get();
    void* data = scope_.gpu ? get<void*>(KernelContext_GetScratchBuffer, context_,
                                         allocator->info(allocator), bytes + alignment)
                            : allocator->allocate(allocator, bytes + alignment);
    if (!data) throw std::bad_alloc();
    scratch_[scratch_count_++] = data;
    return (void*)((uintptr_t(data) + alignment - 1) & -alignment);
  }

  // Of the inferred shape. An output that the node leaves out is written all the same.
  void* output_memory(int index) {
    const FerruleTensor& tensor = inferred_[index].tensor;
    if (!kernel_.output_types[index]) return scratch(byte_count(tensor));
    return get<void*>(GetTensorMutableData, get<Value*>(KernelContext_GetOutput, context_, index,
                                                        tensor.shape, tensor.rank));
  }

  struct Halves {
    Run& run;

    int expect_sizes(uint32_t) { return FERRULE_OK; }
    int enqueue(int phase) { return run.enqueue(phase); }
    int infer(const int64_t* sizes) { return run.infer(sizes); }

    template <class Function>
    int blocking(Function function) {
      return function();
    }

    int read_sizes(uint32_t which, int64_t* sizes) {
      const FerruleTensor* outputs = run.outputs_;
      for (uint32_t rest = which; rest; rest &= rest - 1)
        run.copy(&sizes[ctz(rest)], outputs[ctz(rest)].data, type_bytes(outputs[ctz(rest)].type));
      run.wait();
      for (uint32_t rest = which; rest; rest &= rest - 1)
        if (outputs[ctz(rest)].type == FERRULE_INT32) sizes[ctz(rest)] = int32_t(sizes[ctz(rest)]);
      return FERRULE_OK;
    }

    // An output cannot shrink, so while any size is open the results go to scratch memory.
    int allocate(int index, bool is_exact) {
      FerruleTensor& output = run.outputs_[index] = run.inferred_[index].tensor;
      output.data = is_exact ? run.output_memory(index) : run.scratch(byte_count(output));
      return FERRULE_OK;
    }

    int trim(int index) {
      if (run.kernel_.output_types[index])
        run.copy(run.output_memory(index), run.outputs_[index].data,
                 byte_count(run.inferred_[index].tensor));
      return FERRULE_OK;
    }
  };

  void copy(void* to, const void* from, int64_t bytes) const {
    if (bytes && scope_.gpu)
      check(checked(driver.copy(to, from, bytes, call_.stream), "copying a result"));
    else if (bytes)
      memcpy(to, from, bytes);
  }

  void wait() const {
    if (!scope_.gpu) return;
    check(checked(driver.synchronize_stream(call_.stream), "waiting for a plugin"));
    check(library_.take_fault(plugin_));
  }

  const FerruleLibrary& library_ = *ferrule_library();
  const Kernel& kernel_;
  KernelContext* context_;
  FerrulePlugin* plugin_;
  const FerruleHost host_;
  DeviceScope scope_;
  Owned<FerrulePlugin> clone_;
  FerruleCall call_{};
  FerruleTensor inputs_[FERRULE_MAX_TENSORS], outputs_[FERRULE_MAX_TENSORS];
  FerruleInferred inferred_[FERRULE_MAX_TENSORS];
  void* scratch_[FERRULE_MAX_TENSORS + 1];
  int scratch_count_ = 0;
};

}  // namespace fr::ort
