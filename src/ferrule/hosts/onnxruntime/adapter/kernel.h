// One node of a session.
#pragma once

#include <optional>

#include "attributes.h"
#include "fault_log.h"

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
  Kernel(const Creators& creators, int device_kind, uint32_t host_inputs, bool waits_for_faults,
         const KernelInfo* info)
      : attributes(info),
        creator(attributes.choose(creators)),
        allocator(get<Allocator*>(KernelInfoGetAllocator, info, provider_memory)),
        device{device_kind, 0},
        tactic(attributes.tactic()),
        input_count(int(get<size_t>(KernelInfo_GetInputCount, info))),
        waits_for_faults(waits_for_faults) {
    if (device_kind == FERRULE_CUDA)
      device.index = get<int>(MemoryInfoGetId, allocator->info(allocator.get()));
    check(check_exported_for(device));
    if (device_kind == FERRULE_CUDA) fault_log.emplace(info, creator, device);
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
  const bool waits_for_faults;
  std::optional<FaultLog> fault_log;  // On a GPU.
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
    call.fault = fault_log ? fault_log->slot : nullptr;
    const int status = ferrule_library()->prepare(plugin.get(), &call);
    auto is_doubtful = [](const FerruleTensor& input) { return input.type && !input.rank; };
    if (status != FERRULE_BAD_ARGUMENT || std::none_of(inputs, inputs + input_count, is_doubtful))
      check(status);
  }
};

}  // namespace fr::ort
