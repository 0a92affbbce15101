// Matches the inputs of a TensorRT layer with those that a plugin declares.
//
// TensorRT lists shape inputs apart from tensors, has no mark for an absent input, and asks for
// output types without giving ranks, and for output shapes without giving types.
#pragma once

#include <utility>

#include "hosts/tensorrt/adapter/log.h"

namespace fr::tensorrt {

// One input in the order of Ferrule's ABI.
struct Port {
  enum Source { kAbsent, kTensor, kShape };
  FerruleInputInfo info;
  Source source;
  int32_t index = -1;    // Among the layer's inputs of the same source.
  bool repeats = false;  // A part of a variadic input, with the type and rank of the one before.

  bool accepts(int32_t type) const { return type != FERRULE_ABSENT && (info.types >> type & 1); }

  // A weakly typed builder may call all of these FLOAT until it has chosen formats.
  static constexpr uint64_t kFloatLike = 1 << FERRULE_FLOAT32 | 1 << FERRULE_FLOAT16 |
                                         1 << FERRULE_BFLOAT16 | 1 << FERRULE_FLOAT8_E4M3FN |
                                         1 << FERRULE_INT8;

  std::string accepted() const {
    std::string names;
    for (const Type& type : kTypes)
      if (&type == &type_of(type.id) && accepts(type.id))
        names += join(names.empty() ? "" : " or ", type.name());
    return names.empty() ? "no type that TensorRT allows" : names;
  }
};

class Signature {
 public:
  Signature(const FerruleCreator& creator, const std::string& pinned,
            const std::string& constant_inputs)
      : declared_(creator.input_count), is_variadic_(ferrule_is_variadic(&creator)) {
    for (int32_t i = 0; i < declared_; ++i)
      ports_.push_back(
          {creator.inputs[i], creator.inputs[i].shape_length ? Port::kShape : Port::kTensor});
    std::vector<std::string> pins = split(pinned);
    if (pins.size() > ports_.size())
      refuse("`tensorrt_input_types` has ", pins.size(), " entries, but there are ", declared_,
             " inputs");
    for (size_t i = 0; i < pins.size(); ++i) pin(ports_[i], pins[i]);
    for (const std::string& name : split(constant_inputs))
      if (const FerruleFieldInfo* field = find_field(creator, name))
        ports_.push_back({{field->name, uint64_t{1} << field->type, -1, -1, 0, 0}, Port::kTensor});
  }

  int32_t fewest_tensors() const {
    return std::count_if(ports_.begin(), ports_.end(), [](const Port& port) {
      return port.source == Port::kTensor && !port.info.optional;
    });
  }

  int32_t constant_count() const { return length(ports_) - declared_; }

  // Optional inputs are filled in order, as far as the layer has tensors. Any more are parts of the
  // variadic input.
  std::vector<Port> bind(int32_t tensor_count) const {
    std::vector<Port> ports = ports_;
    int32_t spare = tensor_count - fewest_tensors(), tensors = 0, shapes = 0;
    for (Port& port : ports) {
      if (port.source != Port::kTensor || !port.info.optional) continue;
      if (spare > 0)
        --spare;
      else
        port.source = Port::kAbsent;
    }
    if (is_variadic_ && spare > 0) {
      Port part = ports[declared_ - 1];
      part.info.like = declared_ - 1;
      part.repeats = true;
      ports.insert(ports.begin() + declared_, std::exchange(spare, 0), part);
    }
    if (length(ports) > FERRULE_MAX_TENSORS)
      refuse("a plugin has at most ", FERRULE_MAX_TENSORS, " inputs, but the layer has ",
             ports.size());
    for (Port& port : ports)
      if (port.source != Port::kAbsent)
        port.index = port.source == Port::kShape ? shapes++ : tensors++;
    if (spare) {
      std::string names;
      for (const Port& port : ports_)
        if (port.source == Port::kTensor)
          names += join(names.empty() ? "" : ", ", port.info.name,
                        port.info.optional ? " (optional)" : "",
                        is_variadic_ && &port == &ports_[declared_ - 1] ? " (one or more)" : "");
      refuse("expected the input tensors ", names, ", but the layer has ", tensor_count,
             shapes
                 ? "; pass shape inputs as such, with `tensorrt_plugin_shape_input_indices` in ONNX"
                 : "");
    }
    return ports;
  }

 private:
  std::vector<Port> ports_;
  int32_t declared_;
  bool is_variadic_;

  static void pin(Port& port, const std::string& name) {
    if (name.empty() || name == "any") return;
    if (name == "absent" && port.info.optional) {
      port.source = Port::kAbsent;
      return;
    }
    const Type* type = find_type(name);
    if (!type || !port.accepts(type->id))
      refuse("`tensorrt_input_types` says \"", name, "\" for `", port.info.name, "`, which takes ",
             port.accepted());
    port.info.types = uint64_t{1} << type->id;
  }
};

// Inputs with nothing known of the tensors yet. Shape inputs have their type and extent.
inline Tensors blank_inputs(const std::vector<Port>& ports) {
  Tensors inputs(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (ports[i].source != Port::kShape) continue;
    inputs[i].type = ports[i].accepts(FERRULE_INT64) ? FERRULE_INT64 : FERRULE_INT32;
    inputs[i].rank = 1;
    inputs[i].shape[0] = ports[i].info.shape_length;
  }
  return inputs;
}

// Finds shape rules when TensorRT has given only types, only ranks, or neither, by trying the
// missing part until the plugin accepts. An output's type does not depend on ranks in TensorRT,
// nor its shape on types, so any accepted guess gives the answer.
class RuleSearch {
 public:
  static constexpr int32_t kUnknown = -1;
  Tensors inputs;

  RuleSearch(FerrulePlugin* plugin, const std::vector<Port>& ports)
      : inputs(blank_inputs(ports)), plugin_(plugin), ports_(ports) {
    for (size_t i = 0; i < ports.size(); ++i)
      if (ports[i].source == Port::kTensor) inputs[i].type = inputs[i].rank = kUnknown;
  }

  const FerruleShapeRules* try_all() {
    // Inputs most often share a rank, which a plain count would be slow to reach.
    for (int32_t rank : kLikelyRanks)
      if (shared_rank_ = rank; guess(0)) return rules_;
    shared_rank_ = kUnknown;
    return guess(0) ? rules_ : nullptr;
  }

  const FerruleShapeRules& find() {
    if (!try_all())
      refuse(first_problem_.empty() ? "no type that it takes is allowed in TensorRT"
                                    : first_problem_);
    return *rules_;
  }

 private:
  static constexpr int32_t kLikelyRanks[] = {2, 1, 4, 3, 5, 0, 6, 7, 8};
  FerrulePlugin* plugin_;
  const std::vector<Port>& ports_;
  const FerruleShapeRules* rules_ = nullptr;
  std::string first_problem_;
  int32_t shared_rank_ = kUnknown, tries_left_ = 100000;

  bool guess(size_t i) {
    if (tries_left_ <= 0) return false;
    if (i == inputs.size()) {
      --tries_left_;
      if (library().shape_rules(plugin_, inputs.data(), inputs.size(), &rules_) == FERRULE_OK)
        return true;
      if (first_problem_.empty()) first_problem_ = library().error_text();
      return false;
    }
    FerruleTensor& input = inputs[i];
    const Port& port = ports_[i];
    auto with = [&](int32_t& part, int32_t value) {
      part = value;
      if (guess(i)) return true;
      part = kUnknown;
      return false;
    };
    if (input.type == kUnknown) {
      int32_t like = port.info.like < 0 ? FERRULE_ABSENT : inputs[port.info.like].type;
      for (const Type& type : kTypes)
        if (type.tensor && port.accepts(type.id) && (!like || like == type.id) &&
            with(input.type, type.id))
          return true;
      return false;
    }
    if (input.rank != kUnknown) return guess(i + 1);
    if (port.repeats) return with(input.rank, inputs[i - 1].rank);
    if (port.info.rank >= 0) return with(input.rank, port.info.rank);
    if (shared_rank_ != kUnknown) return with(input.rank, shared_rank_);
    for (int32_t rank : kLikelyRanks)
      if (with(input.rank, rank)) return true;
    return false;
  }
};

}  // namespace fr::tensorrt
