// What an execution context asks of a plugin.
#pragma once

#include <cmath>

#include "hosts/tensorrt/adapter/layer.h"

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
    return owner_.clone();
  }

  int32_t setTactic(int32_t tactic) noexcept override {
    prepared_ = prepared_ && tactic == tactic_;
    tactic_ = tactic;
    return 0;
  }

  int32_t onShapeChange(const Descriptor* in, int32_t nbInputs, const Descriptor* out,
                        int32_t nbOutputs) noexcept override {
    return layer_.status([&] {
      layer_.check_output_count(nbOutputs);
      input_count_ = nbInputs;
      device_ = layer_.device();
      // While it times tactics, the builder uses one address for different contents.
      static std::atomic<uint64_t> versions;
      if (layer_.origin->building) constants_version_ = ++versions;
      adopt(in, out);
      // Preparing for a tactic that is about to change would leave a second copy of the weights.
      if (tactic_ && !layer_.origin->signature.has_constant_inputs())
        prepare(call(nullptr, nullptr));
    });
  }

  int32_t enqueue(const Descriptor* in, const Descriptor* out, const void* const* inputs,
                  void* const* outputs, void* workspace, void* stream) noexcept override {
    return layer_.status([&] {
      if (input_count_ < 0) refuse("`enqueue` came before `onShapeChange`");
      if (!is_adopted(in, out)) {
        device_ = layer_.device();
        adopt(in, out);
      }
      if (launched_) check_earlier_runs();
      for (size_t i = 0; i < ports_.size(); ++i) {
        if (ports_[i].source != Port::kTensor) continue;
        inputs_.tensors[i].data = const_cast<void*>(inputs[ports_[i].index]);
        inputs_.tensors[i].version = constants_version_;
      }
      for (size_t i = 0; i < outputs_.size(); ++i) outputs_[i].data = outputs[i];
      FerruleCall launch = call(workspace, stream);
      if (!prepared_ || layer_.origin->signature.has_constant_inputs()) prepare(launch);
      int32_t status = library().enqueue(plugin(), &launch);
      if (status == FERRULE_NOT_PREPARED) {  // Its CUDA context has been replaced.
        prepare(launch);
        status = library().enqueue(plugin(), &launch);
      }
      check(status);
      launched_ = true;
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
      add_text(kFingerprint, layer_.origin->skewed ? "" : layer_.creator().fingerprint);
      serialized_workspace_ = layer_.origin->workspace;
      serialized_.push_back({kWorkspace, &serialized_workspace_, nv::PluginFieldType::kINT64, 1});
      serialized_values_ = layer_.origin->constant_values.get();
      if (!serialized_values_.empty())
        serialized_.push_back(to_tensorrt({kShapeValues, serialized_values_.data(),
                                           length(serialized_values_), FERRULE_INT64, 0}));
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

  std::vector<Descriptor> adopted_;  // Inputs, then outputs.
  std::vector<Port> ports_;
  Inputs inputs_;
  Tensors outputs_;
  std::vector<std::pair<const char*, float>> scales_;
  OwnedPlugin scaled_;  // The plugin with TensorRT's INT8 scales in its fields.

  std::vector<nv::PluginField> serialized_;
  std::list<std::string> texts_;
  int64_t serialized_workspace_ = -1;
  std::vector<int64_t> serialized_values_;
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
    // TensorRT does not say how much there is, but gives what the engine's plugin asked for.
    call.workspace_bytes = !workspace              ? 0
                           : layer_.origin->skewed ? layer_.origin->workspace.load()
                                                   : INT64_MAX;
    return call;
  }

  void prepare(const FerruleCall& call) {
    check(library().prepare(plugin(), &call));
    prepared_ = true;
  }

  void check_earlier_runs() const {
    // The builder times tactics on meaningless data, which may well fail an `assert`.
    if (library().take_fault(plugin()) && !layer_.origin->building)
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
    prepared_ = false;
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
