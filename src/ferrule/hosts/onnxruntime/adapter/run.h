// One run of one node.
#pragma once

#include <atomic>

#include "kernel.h"
#include "plugins/native/halves.h"
#include "plugins/native/mirrors.h"

namespace fr::ort {

class Run {
 public:
  Run(Kernel& kernel, KernelContext* context)
      : kernel_(kernel),
        context_(context),
        plugin_(kernel.plugin.get()),
        host_(lend_threads(context)),
        scope_(kernel.device),
        relaxed_(scope_) {}
  ~Run() {
    // After a failure, a kernel may be about to write to what another run would be given next.
    if (owes_wait_) driver.synchronize_stream(call_.stream);
    release_fault_slot(own_fault_);
    while (scratch_count_)
      kernel_.allocator->release(kernel_.allocator.get(), scratch_[--scratch_count_]);
  }

  void compute() {
    check(scope_.status);
    call_.device = kernel_.device, call_.host = &host_, call_.tactic = kernel_.tactic;
    call_.inputs = inputs_, call_.input_count = kernel_.input_count;
    call_.outputs = outputs_, call_.output_count = kernel_.creator.output_count;
    if (scope_.gpu) join_stream();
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
    if (Halves host{*this, Mirrors(call_)}; has_dependent_output)
      check(run_in_halves(host, kernel_.creator, call_, inferred_));
    else
      check(enqueue(FERRULE_PHASE_ALL));
    // What a clone has prepared goes with it, so its kernels must have finished.
    if (owes_wait_ || (clone_ && scope_.gpu)) wait();
  }

 private:
  void join_stream() {
    call_.stream = get<void*>(KernelContext_GetGPUComputeStream, context_);
    call_.fault = kernel_.fault_log->slot;
    call_.extensions = &fault_watch_.extension;
    is_captured_ = may_be_capturing(call_.stream);
    if (is_captured_ && !kernel_.has_fixed_constants)
      check(fail(FERRULE_BAD_ARGUMENT,
                 "%s: a CUDA graph cannot hold a node whose constant input is not an initializer",
                 kernel_.creator.name));
  }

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

  // Runs overlap, so one that will wait has a slot of its own for faults. The others use the log's.
  int enqueue(int phase, bool waits_for_size = false) {
    call_.phase = phase;
    if (!scope_.gpu) return library_.enqueue(plugin_, &call_);
    const bool can_wait = !is_captured_ && (kernel_.waits_for_faults || waits_for_size || clone_);
    if (can_wait && !own_fault_) FR_TRY(acquire_fault_slot(&own_fault_));
    call_.fault = can_wait ? own_fault_ : kernel_.fault_log->slot;
    fault_watch_.may_fault = 1;
    const int status = library_.enqueue(plugin_, &call_);
    if (!fault_watch_.may_fault) return status;
    owes_wait_ |= can_wait;
    if (!can_wait && kernel_.fault_log->watch() && kernel_.waits_for_faults)
      kernel_.fault_log->write(warning,
                               "a fault in its kernels cannot fail a replay of a CUDA graph, and "
                               "is only logged. Set ferrule.wait_for_faults to 0 to accept that");
    return status;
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
    Mirrors mirrors;
    uint32_t unread = 0;

    int expect_sizes(uint32_t which) {
      unread = which;
      return run.scope_.gpu ? mirrors.open(which) : FERRULE_OK;
    }
    int enqueue(int phase) { return run.enqueue(phase, unread); }
    int infer(const int64_t* sizes) { return run.infer(sizes); }

    template <class Function>
    int blocking(Function function) {
      return function();
    }

    int read_sizes(uint32_t which, int64_t* sizes) {
      unread &= ~which;
      if (run.scope_.gpu) {
        FR_TRY(mirrors.read(which, sizes));
        return run.own_fault();
      }
      for (; which; which &= which - 1) {
        const FerruleTensor& size = run.outputs_[ctz(which)];
        sizes[ctz(which)] = integer_at(size.data, size.type);
      }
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

  void wait() {
    check(checked(driver.synchronize_stream(call_.stream), "waiting for a plugin"));
    check(own_fault());
  }

  // Once the stream has been waited for.
  int own_fault() {
    owes_wait_ = false;
    const int status = take_fault(own_fault_);
    return status ? fail(status, "%s: %s", kernel_.creator.name, error_text()) : FERRULE_OK;
  }

  const FerruleLibrary& library_ = *ferrule_library();
  Kernel& kernel_;
  KernelContext* context_;
  FerrulePlugin* plugin_;
  const FerruleHost host_;
  DeviceScope scope_;
  OutsideCapture relaxed_;  // Another session may be capturing a graph.
  Owned<FerrulePlugin> clone_;
  FerruleCall call_{};
  FerruleFaultWatch fault_watch_{{FERRULE_EXTENSION_FAULT_WATCH}};
  FaultSlot* own_fault_ = nullptr;
  bool is_captured_ = false, owes_wait_ = false;
  FerruleTensor inputs_[FERRULE_MAX_TENSORS], outputs_[FERRULE_MAX_TENSORS];
  FerruleInferred inferred_[FERRULE_MAX_TENSORS];
  void* scratch_[FERRULE_MAX_TENSORS + 1];
  int scratch_count_ = 0;
};

}  // namespace fr::ort
