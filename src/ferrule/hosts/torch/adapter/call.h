// One call of an operator.
#pragma once

#include <optional>
#include <utility>

#include "arguments.h"
#include "instances.h"
#include "plugins/native/halves.h"
#include "plugins/native/mirrors.h"

namespace fr::torch {

inline bool waits_for_faults = true;

// PyTorch's threads spin after each of its own operators, so a second pool would fight them.
inline FerruleHost lend_threads() {
  FerruleHost host{};
  uint32_t threads;
  require(torch_get_num_threads(&threads), "counting its threads");
  host.threads = int32_t(threads);
  host.parallel_for = [](void*, int64_t count, void (*task)(void*, int64_t), void* data) {
    struct Job {
      void (*task)(void*, int64_t);
      void* data;
    } job{task, data};
    auto run = [](int64_t first, int64_t last, void* job) {
      while (first < last) ((Job*)job)->task(((Job*)job)->data, first++);
    };
    torch_parallel_for(0, count, 1, run, &job);
  };
  return host;
}

// A failure of the plugin's own, whose text already has its name.
struct PluginFailure {
  int status;
};

class Call {
 public:
  Call(int index, uint64_t* stack)
      : index_(index), operator_(operators[index]), creator_(*library_.creators[index]) {
    arguments_.reserve(operator_.parameter_count);
    for (int position = 0; position < operator_.parameter_count; ++position)
      arguments_.emplace_back(operator_.parameters[position], stack[position]);
  }

  void run(uint64_t* results) {
    find_place();
    read_inputs();
    call_.device = place_.device();
    DeviceScope scope(call_.device);
    check(scope.status);
    if (scope.gpu) {
      call_.stream = current_stream(place_.index);
      is_captured_ = call_.stream && may_be_capturing(call_.stream);
    }
    find_plugin(read_arrays());
    call_.inputs = inputs_, call_.outputs = outputs_, call_.output_count = creator_.output_count;
    infer(nullptr);
    const bool has_dependent_output = allocate_outputs();
    if (place_.is_meta() && has_dependent_output)
      check(fail(FERRULE_UNSUPPORTED,
                 "an output's shape depends on data. To trace it, call ferrule.torch.operator for "
                 "the plugin first"));
    if (!place_.is_meta()) compute(scope, has_dependent_output);
    for (int index = 0; index < call_.output_count; ++index)
      if (results_[index]) *results++ = results_[index].release();
  }

 private:
  static void passed(int status) {
    if (status) throw PluginFailure{status};
  }

  // In the order of the schema.
  template <class Visit>
  void for_each(Role role, Visit visit) {
    for (int position = 0; position < operator_.parameter_count; ++position)
      if (const Parameter& parameter = operator_.parameters[position]; parameter.role == role)
        visit(parameter, arguments_[position]);
  }

  // Constant arrays may stay on the CPU wherever the call runs.
  void find_place() {
    std::optional<Place> found;
    auto note = [&](const Parameter& parameter, const Argument& argument) {
      for (const Tensor& tensor : argument.tensors) {
        const Place place = tensor.place();
        if (!place.is_cpu() && !place.is_cuda() && !place.is_meta())
          check(fail(FERRULE_BAD_ARGUMENT, "plugins run only on the CPU and on CUDA"));
        if (parameter.role == Role::array && place.is_cpu()) continue;
        if (found && *found != place)
          check(fail(FERRULE_BAD_ARGUMENT,
                     "all tensors must be on one device, but they are on %s and %s",
                     found->text().c_str(), place.text().c_str()));
        found = place;
      }
    };
    for_each(Role::input, note);
    for_each(Role::array, note);
    place_ = found.value_or(Place::cpu());
  }

  FerruleTensor& input_at(int position) {
    if (position >= FERRULE_MAX_TENSORS)
      check(fail(FERRULE_BAD_ARGUMENT, "it takes at most %d inputs and constant arrays",
                 FERRULE_MAX_TENSORS));
    call_.input_count = max(call_.input_count, position + 1);
    return inputs_[position] = {};
  }

  bool is_written(int input) const {
    for (int output = 0; output < creator_.output_count; ++output)
      if (ferrule_in_place_input(&creator_, output) == input) return true;
    return false;
  }

  void read_inputs() {
    for_each(Role::input, [&](const Parameter& parameter, Argument& argument) {
      const char* name = creator_.inputs[parameter.index].name;
      int position = parameter.index;
      if (parameter.kind == Kind::tensor && parameter.is_list &&
          (argument.tensors.empty() || !argument.is_given))
        check(fail(FERRULE_BAD_ARGUMENT, "`%s` must be a list of at least one tensor", name));
      if (FerruleTensor& input = input_at(position); argument.is_given && argument.tensors.empty())
        input = {argument.bytes.data(), FERRULE_INT64, 1, {argument.number_count()}};
      for (Tensor& tensor : argument.tensors)
        input_at(position++) = dense(tensor, name, is_written(parameter.index));
    });
  }

  FerruleTensor dense(Tensor& tensor, const char* name, bool is_written) const {
    FerruleTensor view = tensor.form(name);
    if (!tensor.is_contiguous()) {
      if (is_written)
        check(
            fail(FERRULE_BAD_ARGUMENT, "`%s` is written in place, so it must be contiguous", name));
      tensor = tensor.copy(view, place_);
    }
    if (place_.is_meta()) return view;
    if (is_written) tensor.count_write();
    view.data = is_written ? tensor.data_to_write() : tensor.data();
    return view;
  }

  std::vector<Array> read_arrays() {
    std::vector<Array> arrays;
    for_each(Role::array, [&](const Parameter& parameter, const Argument& argument) {
      if (!argument.is_given) return;
      const Tensor& tensor = argument.tensors[0];
      const FerruleFieldInfo& info = creator_.fields[parameter.index];
      Array array{info.name, &tensor, tensor.form(info.name), info.type};
      if (!tensor.is_contiguous())
        check(fail(FERRULE_BAD_ARGUMENT,
                   "`%s` must be contiguous. Call .contiguous() once, and keep the result",
                   info.name));
      // This may be Inductor, whose writes only the operator from Python can keep track of.
      if (place_.is_meta())
        check(fail(FERRULE_UNSUPPORTED,
                   "compiled code could change `%s` unseen. To trace a call with a constant array, "
                   "call ferrule.torch.operator for the plugin first",
                   info.name));
      array.view.data = tensor.data();
      array.is_field = array.is_widened() || (place_.is_cuda() && tensor.place().is_cpu());
      if (!array.is_field) input_at(call_.input_count) = array.view;
      arrays.push_back(array);
    });
    return arrays;
  }

  void find_plugin(const std::vector<Array>& arrays) {
    std::vector<FerruleField> fields;
    std::string settings;
    for_each(Role::setting, [&](const Parameter& parameter, const Argument& argument) {
      fields.push_back(argument.as_field(creator_.fields[parameter.index], parameter.kind));
      append(settings, argument.is_given ? int64_t(argument.bytes.size()) : -1);
      settings += argument.bytes;
    });
    family_ = find_family(arrays);
    instance_ = families->instance(*family_, settings, [&](auto* relative, FerrulePlugin** made) {
      if (relative) return passed(library_.clone(relative, fields.data(), fields.size(), made));
      std::string constants;
      std::vector<Tensor> copies;
      for (const Array& array : arrays) {
        if (array.is_field)
          fields.push_back(as_field(array, copies));
        else
          constants += (constants.empty() ? "" : ",") + std::string(array.name);
      }
      fields.push_back(
          {FERRULE_CONSTANT_INPUTS, constants.data(), int64_t(constants.size()), FERRULE_TEXT});
      constexpr uint64_t known = FERRULE_KNOWS_IN_PLACE | FERRULE_KNOWS_VARIADIC;
      passed(ferrule_create(&library_, &creator_, known, fields.data(), fields.size(), made));
    });
    if (is_captured_) instance_->is_in_graph = true;
    plugin_ = instance_->plugin;
  }

  // The result may point into `copies`.
  FerruleField as_field(const Array& array, std::vector<Tensor>& copies) const {
    FerruleTensor form = array.view;
    if (!array.is_widened())
      return {array.name, form.data, element_count(form), form.type, /*borrowed=*/1};
    form.type = array.declared_type;
    if (is_captured_ && array.tensor->place().is_cuda())
      check(fail(FERRULE_BAD_ARGUMENT,
                 "`%s` must be widened to %s, which a CUDA graph cannot capture. Make the call "
                 "once before capturing it",
                 array.name, type_name(form.type)));
    const Tensor& wide = copies.emplace_back(array.tensor->copy(form, Place::cpu()));
    return {array.name, wide.data(), element_count(form), form.type};
  }

  template <class Value>
  static void append(std::string& key, const Value& value) {
    key.append((const char*)&value, sizeof value);
  }

  // An array that kernels read where it lies needs no watching: only its address is remembered.
  std::shared_ptr<Family> find_family(const std::vector<Array>& arrays) {
    std::string key;
    std::vector<Array> copied;
    std::vector<int64_t> versions;
    append(key, index_);
    for (const Array& array : arrays) {
      const bool is_copied = array.is_field || operator_.has_prepare_steps;
      append(key, array.name), append(key, array.is_field), append(key, is_copied);
      if (!is_copied) continue;
      append(key, array.view);
      copied.push_back(array);
      if (versions.emplace_back(array.tensor->version()) < 0) return family_for_once(array);
    }
    return families->find(key, copied, versions, is_captured_);
  }

  std::shared_ptr<Family> family_for_once(const Array& array) const {
    static std::atomic<bool> has_warned;
    const int status =
        fail(FERRULE_BAD_ARGUMENT,
             "`%s` was made in inference mode, where changes cannot be seen, so it "
             "is prepared again for each call. Make or load it outside%s",
             array.name, is_captured_ ? ", or a CUDA graph cannot hold the call" : "");
    if (is_captured_) check(status);
    if (element_count(array.view) >= 1 << 16 && !has_warned.exchange(true)) warn(error_text());
    return std::make_shared<Family>();
  }

  void infer(const int64_t* sizes) {
    passed(library_.infer(plugin_, inputs_, inputs_, call_.input_count, sizes, inferred_, nullptr));
  }

  // Returns whether some must wait, because their shapes depend on data.
  bool allocate_outputs() {
    bool has_dependent_output = false;
    for (int index = 0; index < call_.output_count; ++index) {
      outputs_[index] = inferred_[index].tensor;
      if (const int input = ferrule_in_place_input(&creator_, index); input >= 0)
        outputs_[index].data = inputs_[input].data;
      else if (inferred_[index].dependent_axes)
        has_dependent_output = true;
      else
        allocate_output(index);
    }
    return has_dependent_output;
  }

  void allocate_output(int index) {
    FerruleTensor& output = outputs_[index] = inferred_[index].tensor;
    results_[index] = Tensor::empty(output, place_);
    if (!place_.is_meta()) output.data = results_[index].data_to_write();
  }

  void compute(const DeviceScope& scope, bool has_dependent_output) {
    const FerruleHost host = scope.gpu ? FerruleHost{} : lend_threads();
    call_.host = &host;
    for_each(Role::tactic, [&](const Parameter&, const Argument& argument) {
      const int64_t tactic =
          argument.is_given ? integer_at(argument.bytes.data(), FERRULE_INT64) : 0;
      if (tactic < 0 || tactic > highest<int32_t>)
        check(fail(FERRULE_BAD_ARGUMENT, "a tactic is an integer from `plugin.tactics(...)`"));
      call_.tactic = int32_t(tactic);
    });
    Faults faults(*this, scope, has_dependent_output);
    prepare();
    const Tensor workspace = allocate_workspace();
    if (Halves host{*this, faults, Mirrors(call_)}; has_dependent_output)
      check(run_in_halves(host, creator_, call_, inferred_));
    else
      enqueue(FERRULE_PHASE_ALL, faults);
    faults.report();
  }

  void prepare() {
    int status = library_.prepare(plugin_, &call_);
    if (status == FERRULE_OUT_OF_MEMORY && !is_captured_) {
      families->release(/*even_in_graphs=*/false);
      status = library_.prepare(plugin_, &call_);
    }
    passed(status);
  }

  // On a GPU, PyTorch gives it out again only in the stream's order.
  Tensor allocate_workspace() {
    passed(library_.workspace_size(plugin_, call_.device, call_.tactic, inputs_, inputs_,
                                   call_.input_count, &call_.workspace_bytes));
    if (!call_.workspace_bytes) return Tensor();
    const int64_t bytes = call_.workspace_bytes + workspace_alignment;
    Tensor memory = Tensor::empty({nullptr, FERRULE_UINT8, 1, {bytes}}, place_);
    const uintptr_t start = uintptr_t(memory.data_to_write());
    call_.workspace = (void*)((start + workspace_alignment - 1) & -workspace_alignment);
    return memory;
  }

  // Gives the call a fault slot of its own, so that a GPU kernel's failure is this call's error.
  // A call that cannot wait leaves it in the plugin's slot, and a later one turns it into a
  // warning.
  class Faults {
   public:
    FerruleFaultWatch watch{{FERRULE_EXTENSION_FAULT_WATCH}};
    bool is_pending = false;  // A kernel that can fail may still be running.

    Faults(Call& call, const DeviceScope& scope, bool waits_anyway) : call_(call.call_) {
      if (!scope.gpu) return;
      if (call.instance_->has_unwatched_calls && call.library_.take_fault(call.plugin_))
        warn((std::string("an earlier call failed: ") + error_text()).c_str());
      if (call.is_captured_ || !(waits_for_faults || waits_anyway)) {
        call.instance_->has_unwatched_calls = true;
        return;
      }
      GpuContext* context;
      check(scope.context(&context));
      check(acquire_fault_slot(&call_.fault));
      call_.extensions = &watch.extension;
    }
    ~Faults() {
      if (call_.fault && is_pending) driver.synchronize_stream(call_.stream);
      release_fault_slot(call_.fault);
    }

    void report() {
      if (!call_.fault || !std::exchange(is_pending, false)) return;
      check(checked(driver.synchronize_stream(call_.stream), "waiting for a kernel"));
      check(take_fault(call_.fault));
    }

   private:
    FerruleCall& call_;
  };

  void enqueue(int phase, Faults& faults) {
    call_.phase = phase;
    faults.watch.may_fault = 1;
    int status;
    // Another thread may have prepared the plugin for other constant arrays since we did.
    while ((status = library_.enqueue(plugin_, &call_)) == FERRULE_NOT_PREPARED) prepare();
    faults.is_pending |= faults.watch.may_fault;
    passed(status);
  }

  struct Halves {
    Call& call;
    Faults& faults;
    Mirrors mirrors;

    bool is_on_gpu() const { return call.place_.is_cuda(); }
    int expect_sizes(uint32_t which) { return is_on_gpu() ? mirrors.open(which) : FERRULE_OK; }
    int enqueue(int phase) { return call.enqueue(phase, faults), FERRULE_OK; }
    int infer(const int64_t* sizes) { return call.infer(sizes), FERRULE_OK; }
    int allocate(int index, bool) { return call.allocate_output(index), FERRULE_OK; }

    template <class Function>
    int blocking(Function function) {
      return function();
    }

    int read_sizes(uint32_t which, int64_t* sizes) {
      if (is_on_gpu()) {
        FR_TRY(mirrors.read(which, sizes));
        faults.is_pending = false;
        return take_fault(call.call_.fault);
      }
      for (; which; which &= which - 1) {
        const FerruleTensor& size = call.outputs_[ctz(which)];
        sizes[ctz(which)] = integer_at(size.data, size.type);
      }
      return FERRULE_OK;
    }

    // A view would keep all the memory of the upper bound.
    int trim(int index) {
      const FerruleTensor& exact = call.inferred_[index].tensor;
      if (same_shape(exact, call.outputs_[index])) return FERRULE_OK;
      call.results_[index] = call.results_[index].alias(exact).copy(exact, call.place_);
      return FERRULE_OK;
    }
  };

  const FerruleLibrary& library_ = *ferrule_library();
  const int index_;
  const Operator& operator_;
  const FerruleCreator& creator_;
  std::vector<Argument> arguments_;
  Place place_;
  bool is_captured_ = false;
  std::shared_ptr<Family> family_;
  std::shared_ptr<Instance> instance_;
  FerrulePlugin* plugin_;
  FerruleCall call_{};
  FerruleTensor inputs_[FERRULE_MAX_TENSORS], outputs_[FERRULE_MAX_TENSORS];
  FerruleInferred inferred_[FERRULE_MAX_TENSORS];
  Tensor results_[FERRULE_MAX_TENSORS];
};

}  // namespace fr::torch
