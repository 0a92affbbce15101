// What TensorRT's builder asks of a plugin: types, shapes, formats, workspace and tactics.
#pragma once

#include <cinttypes>
#include <utility>

#include "hosts/tensorrt/adapter/layer.h"

namespace fr::tensorrt {

class BuildCapability final : public nv::IPluginV3OneBuildV2 {
 public:
  using Descriptor = nv::DynamicPluginTensorDesc;

  explicit BuildCapability(Layer& layer) : layer_(layer) {}
  BuildCapability(Layer& layer, const BuildCapability& source)
      : layer_(layer), types_(source.types_), tactics_(source.tactics_) {}

  int32_t getNbOutputs() const noexcept override { return layer_.creator().output_count; }

  int32_t getOutputDataTypes(nv::DataType* out, int32_t nbOutputs, const nv::DataType* in,
                             int32_t nbInputs) const noexcept override {
    return layer_.status([&] {
      layer_.check_output_count(nbOutputs);
      std::vector<Port> ports = bind(nbInputs);
      std::vector<nv::DataType> types(in, in + nbInputs);
      if (!Log::is_from_11_on()) reinterpret_floats(ports, types);
      RuleSearch search(plugin(), ports);
      set_types(search.inputs, ports, types.data());
      const FerruleShapeRules& rules = search.find();
      for (int32_t i = 0; i < nbOutputs; ++i) out[i] = to_tensorrt(rules.outputs[i].type);
      types_ = std::move(types);
    });
  }

  int32_t getOutputShapes(const nv::DimsExprs* in, int32_t nbInputs, const nv::DimsExprs* shapeIn,
                          int32_t nbShapeInputs, nv::DimsExprs* out, int32_t nbOutputs,
                          nv::IExprBuilder& builder) noexcept override {
    return layer_.status([&] {
      layer_.check_output_count(nbOutputs);
      std::vector<Port> ports = bind(nbInputs);
      layer_.origin->constant_values.observe(constants_among(ports, shapeIn, nbShapeInputs));
      RuleSearch search(plugin(), ports);
      if (length(types_) == nbInputs) set_types(search.inputs, ports, types_.data());
      for (size_t i = 0; i < ports.size(); ++i)
        if (ports[i].source == Port::kTensor)
          search.inputs[i].rank = checked_rank(in[ports[i].index].nbDims);
      ShapeReplay(search.find(), ports, in, shapeIn, builder).write(out, nbOutputs);
    });
  }

  // TensorRT fills in the descriptors one by one, so none after `pos` may be read.
  bool supportsFormatCombination(int32_t pos, const Descriptor* inOut, int32_t nbInputs,
                                 int32_t nbOutputs) noexcept override {
    bool supported = false;
    layer_.status([&] {
      layer_.check_output_count(nbOutputs);
      if (pos < 0 || pos >= nbInputs + nbOutputs) refuse("there is no tensor at position ", pos);
      if (inOut[pos].desc.format != nv::TensorFormat::kLINEAR) return;
      std::vector<Port> ports = bind(nbInputs);
      Tensors inputs = blank_inputs(ports);
      for (size_t i = 0; i < ports.size(); ++i) {
        const Port& port = ports[i];
        if (port.source != Port::kTensor || port.index > pos) continue;
        inputs[i].type = from_tensorrt(inOut[port.index].desc.type);
        inputs[i].rank = checked_rank(inOut[port.index].desc.dims.nbDims);
        int32_t like = port.info.like < 0 ? FERRULE_ABSENT : inputs[port.info.like].type;
        if (!port.accepts(inputs[i].type) || (like && like != inputs[i].type)) return;
      }
      const FerruleShapeRules* rules = nullptr;
      if (pos >= nbInputs - 1 &&
          library().shape_rules(plugin(), inputs.data(), inputs.size(), &rules))
        return;
      if (pos == nbInputs - 1 && !is_exported(inputs)) return;
      supported = pos < nbInputs ||
                  from_tensorrt(inOut[pos].desc.type) == rules->outputs[pos - nbInputs].type;
    });
    return supported;
  }

  int32_t configurePlugin(const Descriptor* in, int32_t nbInputs, const Descriptor* out,
                          int32_t nbOutputs) noexcept override {
    return layer_.status([&] {
      // `getWorkspaceSize` has no way to fail, so whatever would fail there does so here.
      workspace(in, nbInputs, out, nbOutputs);
      Inputs inputs = at(&Descriptor::opt, in, nbInputs, out, nbOutputs);
      auto list = [&](int32_t count) {
        tactics_.resize(count);
        check(library().tactics(plugin(), layer_.device(), inputs.tensors.data(),
                                inputs.tensors.size(), tactics_.data(), &count));
        return count;
      };
      list(list(0));
      // TensorRT does not allow 0 in the list. An id that no tactic has also selects the default.
      std::replace(tactics_.begin(), tactics_.end(), 0, INT32_MAX);
      if (tactics_.size() == 1) tactics_.clear();
      layer_.input_kinds.clear();
      for (const Descriptor& each : span(in, nbInputs))
        layer_.input_kinds.insert(layer_.input_kinds.end(),
                                  {static_cast<int64_t>(each.desc.type), each.opt.nbDims});
    });
  }

  size_t getWorkspaceSize(const Descriptor* in, int32_t nbInputs, const Descriptor* out,
                          int32_t nbOutputs) const noexcept override {
    int64_t bytes = 0;
    layer_.status([&] { bytes = workspace(in, nbInputs, out, nbOutputs); });
    return bytes;
  }

  int32_t getNbTactics() noexcept override { return tactics_.size(); }

  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override {
    return layer_.status([&] {
      if (count != length(tactics_)) refuse("there are ", tactics_.size(), " tactics, not ", count);
      std::copy(tactics_.begin(), tactics_.end(), tactics);
    });
  }

  // Layers that differ only in the values of their weights take the same time.
  const char* getTimingCacheID() noexcept override {
    uint64_t hash = 14695981039346656037u;  // FNV-1a.
    auto add = [&](const void* data, size_t bytes) {
      for (uint8_t byte : span(static_cast<const uint8_t*>(data), bytes))
        hash = (hash ^ byte) * 1099511628211u;
    };
    add(layer_.origin->input_types.c_str(), layer_.origin->input_types.size() + 1);
    for (const FerruleField& field : fields_of(plugin())) {
      const FerruleFieldInfo* info = find_field(layer_.creator(), field.name);
      add(&field.length, sizeof field.length);
      if (!info || info->kind != FERRULE_FIELD_ARRAY)
        add(field.data, type_bytes(field.type, field.length));
    }
    std::snprintf(cache_id_, sizeof cache_id_, "%.64s-%016" PRIx64, layer_.creator().fingerprint,
                  hash);
    return cache_id_;
  }

  // Only declared combinations are accepted, and none of those should be cut off.
  int32_t getFormatCombinationLimit() noexcept override { return 4096; }
  const char* getMetadataString() noexcept override { return layer_.creator().summary; }

  // A TensorRT before 10.3 never asks. It gives two buffers, and the library copies the input.
  int32_t getAliasedInput(int32_t output) noexcept override {
    const FerruleCreator& creator = layer_.creator();
    if (output < 0 || output >= creator.output_count) return -1;
    int32_t input = ferrule_in_place_input(&creator, output);
    if (input < 0) return -1;
    // Shape inputs are numbered apart, and no optional input comes before one that is in place.
    return std::count_if(creator.inputs, creator.inputs + input,
                         [](const FerruleInputInfo& info) { return !info.shape_length; });
  }

 private:
  Layer& layer_;
  mutable std::vector<nv::DataType> types_;
  std::vector<int32_t> tactics_;
  char cache_id_[96] = {};

  FerrulePlugin* plugin() const { return layer_.plugin.get(); }
  std::vector<Port> bind(int32_t count) const { return layer_.origin->signature.bind(count); }

  // An export for one model holds only some variants. The library looks for one before it looks at
  // extents, of which there are none yet.
  bool is_exported(const Tensors& inputs) const {
    int64_t bytes;
    return library().workspace_size(plugin(), layer_.device(), 0, inputs.data(), inputs.data(),
                                    inputs.size(), &bytes) != FERRULE_UNSUPPORTED;
  }

  static void set_types(Tensors& inputs, const std::vector<Port>& ports,
                        const nv::DataType* types) {
    for (size_t i = 0; i < ports.size(); ++i)
      if (ports[i].source == Port::kTensor)
        inputs[i].type = accepted_type(ports[i], types[ports[i].index]);
  }

  // If the plugin refuses the types as they are, those called FLOAT become whatever it does take.
  void reinterpret_floats(const std::vector<Port>& ports, std::vector<nv::DataType>& types) const {
    auto search_among = [&](uint64_t floats) {
      std::vector<Port> narrowed = ports;
      for (Port& port : narrowed)
        if (port.source == Port::kTensor)
          port.info.types &= types[port.index] == nv::DataType::kFLOAT
                                 ? floats
                                 : uint64_t{1} << from_tensorrt(types[port.index]);
      RuleSearch search(plugin(), narrowed);
      return search.try_all() ? search.inputs : Tensors();
    };
    if (!search_among(1 << FERRULE_FLOAT32).empty()) return;
    Tensors found = search_among(Port::kFloatLike);
    std::string changes;
    for (size_t i = 0; i < found.size(); ++i) {
      if (ports[i].source != Port::kTensor) continue;
      nv::DataType was = std::exchange(types[ports[i].index], to_tensorrt(found[i].type));
      if (was != types[ports[i].index])
        changes += join(changes.empty() ? "`" : ", `", ports[i].info.name, "` as ",
                        type_name(found[i].type));
    }
    // In a strongly typed network the builder then finds no format, and does not say why.
    if (!changes.empty() && !layer_.origin->has_warned_of_types.exchange(true))
      layer_.warn("TensorRT reports float32, but the plugin will ask for ", changes,
                  ". In a strongly typed network, add a Cast before the plugin");
  }

  static std::vector<int64_t> constants_among(const std::vector<Port>& ports,
                                              const nv::DimsExprs* given, int32_t count) {
    int32_t expected = std::count_if(ports.begin(), ports.end(),
                                     [](auto& port) { return port.source == Port::kShape; });
    if (count != expected)
      refuse("expected ", expected, " shape inputs, but the layer has ", count);
    std::vector<int64_t> values(count ? place_of(ports.size(), 0) : 0, FERRULE_UNKNOWN);
    for (size_t i = 0; i < ports.size(); ++i) {
      if (ports[i].source != Port::kShape) continue;
      const nv::DimsExprs& shape = given[ports[i].index];
      if (shape.nbDims != ports[i].info.shape_length)
        refuse("the shape input `", ports[i].info.name, "` takes ", ports[i].info.shape_length,
               " values, but got ", shape.nbDims);
      for (int32_t k = 0; k < shape.nbDims; ++k)
        if (shape.d[k]->impl->isConstant())
          values[place_of(i, k)] = shape.d[k]->impl->getConstantValue();
    }
    return values;
  }

  Inputs at(nv::Dims Descriptor::* end, const Descriptor* in, int32_t nbInputs,
            const Descriptor* out, int32_t nbOutputs) const {
    layer_.check_output_count(nbOutputs);
    std::vector<Port> ports = bind(nbInputs);
    Inputs inputs(
        ports, [&](int32_t i) { return in[i].desc.type; }, [&](int32_t i) { return in[i].*end; });
    inputs.recover_values(inputs.rules(plugin()), ports, layer_.origin->constant_values, nbOutputs,
                          [&](int32_t i) { return out[i].*end; });
    return inputs;
  }

  // TensorRT asks once for all tactics.
  int64_t workspace(const Descriptor* in, int32_t nbInputs, const Descriptor* out,
                    int32_t nbOutputs) const {
    Inputs low = at(&Descriptor::min, in, nbInputs, out, nbOutputs);
    Inputs high = at(&Descriptor::max, in, nbInputs, out, nbOutputs);
    FerruleInferred unused[FERRULE_MAX_TENSORS];
    check(library().infer(plugin(), low.tensors.data(), high.tensors.data(), low.tensors.size(),
                          nullptr, unused, nullptr));
    int64_t bytes;
    check(library().workspace_size(plugin(), layer_.device(), -1, low.tensors.data(),
                                   high.tensors.data(), low.tensors.size(), &bytes));
    layer_.ask_for_workspace(bytes);
    return bytes;
  }
};

}  // namespace fr::tensorrt
