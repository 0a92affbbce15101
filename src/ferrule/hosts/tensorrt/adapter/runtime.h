// What an execution context asks of a plugin.
#pragma once

#include <cmath>
#include <utility>

#include "hosts/tensorrt/adapter/layer.h"
#include "hosts/tensorrt/adapter/own_workspace.h"
#include "hosts/tensorrt/adapter/stand_ins.h"

namespace fr::tensorrt {

class RuntimeCapability final : public nv::IPluginV3OneRuntime {
 public:
  using Descriptor = nv::PluginTensorDesc;

  RuntimeCapability(nv::IPluginV3& owner, Layer& layer) : owner_(owner), layer_(layer) {}
  RuntimeCapability(nv::IPluginV3& owner, Layer& layer, const RuntimeCapability& source)
      : owner_(owner), layer_(layer), input_count_(source.input_count_), tactic_(source.tactic_) {}

  // No later call is left to report a failure in the last run.
  ~RuntimeCapability() override {
    if (launched_) layer_.status([&] { check_earlier_runs(); });
  }

  // Prepared weights belong to all contexts, so they cannot come from one context's allocator.
  nv::IPluginV3* attachToContext(nv::IPluginResourceContext*) noexcept override {
    std::unique_ptr<nv::IPluginV3> copy(owner_.clone());
    if (!copy) return nullptr;
    auto& attached = static_cast<RuntimeCapability&>(
        *copy->getCapabilityInterface(nv::PluginCapabilityType::kRUNTIME));
    return layer_.status([&] { attached.prepare_ahead(); }) ? nullptr : copy.release();
  }

  int32_t setTactic(int32_t tactic) noexcept override {
    prepared_ = prepared_ && tactic == tactic_;
    if (tactic != tactic_) needed_workspace_.reset();
    tactic_ = tactic;
    return 0;
  }

  int32_t onShapeChange(const Descriptor* in, int32_t nbInputs, const Descriptor* out,
                        int32_t nbOutputs) noexcept override {
    return layer_.status([&] {
      layer_.check_output_count(nbOutputs);
      // While it times tactics, the builder uses one address for different contents.
      if (layer_.origin->building) {
        stand_ins_.emplace();
        renew_constants();
      }
      // This call also comes whenever an input's address changes.
      if (std::exchange(input_count_, nbInputs) != nbInputs) adopted_.clear();
      if (!is_adopted(in, out) || !same_device(device_, layer_.device())) adopt(in, out);
      // Preparing for a tactic that is about to change would leave a second copy of the weights.
      if (tactic_ && !prepared_ && !constants().count) check(prepare(call(nullptr, nullptr)));
    });
  }

  int32_t enqueue(const Descriptor* in, const Descriptor* out, const void* const* inputs,
                  void* const* outputs, void* workspace, void* stream) noexcept override {
    return layer_.status([&] {
      if (input_count_ < 0) refuse("`enqueue` came before `onShapeChange`");
      if (!is_adopted(in, out)) adopt(in, out);
      if (launched_) check_earlier_runs();
      for (size_t i = 0; i < ports_.size(); ++i)
        if (ports_[i].source == Port::kTensor)
          inputs_.tensors[i].data = const_cast<void*>(inputs[ports_[i].index]);
      for (size_t i = 0; i < outputs_.size(); ++i) outputs_[i].data = outputs[i];
      FerruleCall launch = call(workspace, stream);
      make_up_workspace(launch);
      bool is_timed = layer_.is_being_timed();
      if (is_timed && constants().count) {
        if (!prepare_for_timing(launch)) return;
      } else if (!prepared_ || constants().count) {
        check(prepare(launch));
      }
      int32_t status = library().enqueue(plugin(), &launch);
      if (status == FERRULE_NOT_PREPARED) {  // Its CUDA context has been replaced.
        check(prepare(launch));
        status = library().enqueue(plugin(), &launch);
      }
      launched_ = true;
      // A GPU reports the same failures later, to `check_earlier_runs`.
      if (is_timed && device_.kind == FERRULE_CPU && is_caused_by_data(status)) return;
      check(status);
    });
  }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    int32_t failed = layer_.status([&] {
      serialized_.clear();
      texts_.clear();
      auto add_text = [&](const char* name, std::string text) {
        const std::string& kept = texts_.emplace_back(std::move(text));
        serialized_.push_back(to_tensorrt({name, kept.c_str(), length(kept) + 1, FERRULE_TEXT, 0}));
      };
      for (const FerruleField& field : fields_of(layer_.plugin.get())) {
        if (field.type == FERRULE_TEXT)
          add_text(field.name, text_of(field));
        else
          serialized_.push_back(to_tensorrt(field));
      }
      add_text(kInputTypes, layer_.origin->input_types);
      integers_.clear();
      auto add_integers = [&](const char* name, std::vector<int64_t> values) {
        if (values.empty()) return;
        const std::vector<int64_t>& kept = integers_.emplace_back(std::move(values));
        serialized_.push_back(to_tensorrt({name, kept.data(), length(kept), FERRULE_INT64, 0}));
      };
      add_integers(kWorkspace, {layer_.workspace()});
      add_integers(kShapeValues, layer_.origin->constant_values.get());
      add_integers(kInputKinds, layer_.input_kinds);
      if (layer_.origin->on_cpu) add_text(kOnCpu, "");
      collection_ = {static_cast<int32_t>(serialized_.size()), serialized_.data()};
    });
    return failed ? nullptr : &collection_;
  }

 private:
  nv::IPluginV3& owner_;
  Layer& layer_;
  int32_t input_count_ = -1;
  std::optional<int32_t> tactic_;
  FerruleDevice device_ = {};
  bool prepared_ = false, launched_ = false;
  uint64_t constants_version_ = 0;
  std::optional<StandIns> stand_ins_{std::in_place};
  std::optional<int64_t> needed_workspace_;  // For the adopted shapes and the tactic.
  OwnWorkspace own_workspace_;

  std::vector<Descriptor> adopted_;  // Inputs, then outputs.
  std::vector<Port> ports_;
  Inputs inputs_;
  Tensors outputs_;
  std::vector<std::pair<const char*, float>> scales_;
  OwnedPlugin scaled_;  // The plugin with TensorRT's INT8 scales in its fields.

  std::vector<nv::PluginField> serialized_;
  std::list<std::string> texts_;
  std::list<std::vector<int64_t>> integers_;
  nv::PluginFieldCollection collection_ = {};

  FerrulePlugin* plugin() const { return scaled_ ? scaled_.get() : layer_.plugin.get(); }

  FerruleCall call(void* workspace, void* stream) const {
    FerruleCall call = {};
    call.device = device_;
    call.stream = stream;
    call.tactic = tactic_.value_or(0);
    call.input_count = inputs_.tensors.size();
    call.inputs = inputs_.tensors.data();
    call.output_count = outputs_.size();
    call.outputs = outputs_.data();
    call.workspace = workspace;
    if (workspace) call.workspace_bytes = layer_.workspace() < 0 ? INT64_MAX : layer_.workspace();
    return call;
  }

  Span<FerruleTensor> constants() {
    int32_t count = layer_.origin->signature.constant_count();
    return {inputs_.tensors.data() + inputs_.tensors.size() - count, count};
  }

  void renew_constants() {
    static std::atomic<uint64_t> versions;
    constants_version_ = ++versions;
  }

  int32_t prepare(const FerruleCall& call) {
    for (FerruleTensor& constant : constants()) constant.version = constants_version_;
    int32_t status = library().prepare(plugin(), &call);
    prepared_ = !status;
    return status;
  }

  // So that memory runs out when a context is created, and not in the first request. Constant
  // inputs have no address yet, and an engine of the first release does not tell the types.
  void prepare_ahead() {
    const std::vector<int64_t>& kinds = layer_.input_kinds;
    if (layer_.origin->building || !tactic_ || kinds.empty() || !layer_.has_device() ||
        layer_.origin->signature.constant_count())
      return;
    device_ = layer_.device();
    inputs_ = Inputs(
        layer_.origin->signature.bind(kinds.size() / 2),
        [&](int32_t i) { return static_cast<nv::DataType>(kinds[2 * i]); },
        [&](int32_t i) { return nv::Dims{static_cast<int32_t>(kinds[2 * i + 1]), {}}; });
    check(prepare(call(nullptr, nullptr)));
  }

  // False if there is nothing that it is safe to launch.
  bool prepare_for_timing(const FerruleCall& call) {
    while (!stand_ins_->have_all_failed()) {
      stand_ins_->put_in(constants());
      int32_t status = prepare(call);
      if (!is_caused_by_data(status)) return check(status), true;
      std::string refusal = library().error_text();
      renew_constants();
      if (!stand_ins_->advance(device_, constants()))
        layer_.warn("tactic ", call.tactic, " is not timed, so the builder may choose a slow one. ",
                    "Pass the constant inputs as fields. On made-up ones: ", refusal);
    }
    return false;
  }

  void make_up_workspace(FerruleCall& call) {
    if (layer_.origin->building || layer_.workspace() < 0) return;
    if (!needed_workspace_) {
      int64_t bytes = 0;
      check(library().workspace_size(plugin(), device_, call.tactic, call.inputs, call.inputs,
                                     call.input_count, &bytes));
      needed_workspace_ = bytes;
    }
    if (*needed_workspace_ <= layer_.workspace()) return;
    if (own_workspace_.is_unused())
      layer_.warn("the engine has ", layer_.workspace(), " bytes of workspace, but this library ",
                  "needs ", *needed_workspace_, " on this GPU, so the layer allocates its own. To ",
                  "save that memory, build the engine again here");
    own_workspace_.give_to(call, *needed_workspace_);
  }

  void check_earlier_runs() const {
    if (library().take_fault(plugin()) && !layer_.is_being_timed())
      refuse("an earlier run failed: ", library().error_text());
  }

  bool is_adopted(const Descriptor* in, const Descriptor* out) const {
    auto same = [](const Descriptor& a, const Descriptor& b) {
      return a.type == b.type && same_dims(a.dims, b.dims) &&
             (a.type != nv::DataType::kINT8 || a.scale == b.scale);
    };
    if (adopted_.empty()) return false;
    auto outputs = adopted_.begin() + input_count_;
    return std::equal(adopted_.begin(), outputs, in, same) &&
           std::equal(outputs, adopted_.end(), out, same);
  }

  void adopt(const Descriptor* in, const Descriptor* out) {
    int32_t output_count = layer_.creator().output_count;
    adopted_.clear();
    needed_workspace_.reset();
    prepared_ = false;
    device_ = layer_.device();
    ports_ = layer_.origin->signature.bind(input_count_);
    adopt_scales(in, out);
    inputs_ = Inputs(
        ports_, [&](int32_t i) { return in[i].type; }, [&](int32_t i) { return in[i].dims; });
    const FerruleShapeRules& rules = inputs_.rules(plugin());
    inputs_.recover_values(rules, ports_, layer_.origin->constant_values, output_count,
                           [&](int32_t i) { return out[i].dims; });
    outputs_.assign(output_count, {});
    bool has_sizes = false;
    for (int32_t i = 0; i < output_count; ++i) {
      outputs_[i].type = from_tensorrt(out[i].type);
      set_shape(outputs_[i], out[i].dims);
      has_sizes |= rules.outputs[i].upper >= 0;
    }
    if (has_sizes) adopt_upper_bounds();
    adopted_.assign(in, in + input_count_);
    adopted_.insert(adopted_.end(), out, out + output_count);
  }

  // TensorRT allocates the upper bound of a data-dependent extent, and shows it as -1.
  void adopt_upper_bounds() {
    FerruleInferred inferred[FERRULE_MAX_TENSORS];
    const Tensors& inputs = inputs_.tensors;
    check(library().infer(plugin(), inputs.data(), inputs.data(), inputs.size(), nullptr, inferred,
                          nullptr));
    for (size_t i = 0; i < outputs_.size(); ++i)
      for (int32_t axis = 0; axis < outputs_[i].rank; ++axis)
        if (inferred[i].dependent_axes >> axis & 1)
          outputs_[i].shape[axis] = inferred[i].tensor.shape[axis];
  }

  // The scale of an INT8 tensor `x` goes to the float field `x_scale`, unless the node has set it.
  void adopt_scales(const Descriptor* in, const Descriptor* out) {
    const FerruleCreator& creator = layer_.creator();
    std::vector<FerruleField> changes;
    std::vector<std::pair<const char*, float>> scales;
    auto offer = [&](const char* tensor, const Descriptor& given) {
      if (given.type != nv::DataType::kINT8 || !(given.scale > 0) || std::isinf(given.scale))
        return;
      const FerruleFieldInfo* info = find_field(creator, join(tensor, "_scale"));
      if (!info || info->required || info->kind != FERRULE_FIELD_SCALAR ||
          !is_float_type(info->type))
        return;
      const FerruleField* set = field_of(layer_.plugin.get(), info->name);
      if (std::memcmp(set->data, info->default_value.data, type_bytes(info->type))) return;
      changes.push_back({info->name, &given.scale, 1, FERRULE_FLOAT32, 0});
      scales.emplace_back(info->name, given.scale);
    };
    for (const Port& port : ports_)
      if (port.source == Port::kTensor) offer(port.info.name, in[port.index]);
    for (int32_t i = 0; i < creator.output_count; ++i) offer(creator.outputs[i].name, out[i]);
    if (scales == scales_) return;
    scaled_ = changes.empty() ? nullptr : cloned(layer_.plugin.get(), changes);
    scales_ = std::move(scales);
  }
};

}  // namespace fr::tensorrt
