// Replays a plugin's shape rules on a graph's partly known shapes, which lets ONNX Runtime type,
// check and fuse the nodes that follow.
#pragma once

#include <atomic>

#include "attributes.h"
#include "plugins/native/rules.h"

namespace fr::ort {

class ShapeInference {
 public:
  ShapeInference(const Creators& creators, InferContext* context)
      : context_(context), attributes_(context), creator_(attributes_.choose(creators)) {
    // The arrays cannot be read here, so each stands in as a constant input of unknown length.
    const int declared = int(get<size_t>(ShapeInferContext_GetInputCount, context)) -
                         count_names(attributes_.text(FERRULE_CONSTANT_INPUTS, ""));
    for (int index = 0; index < declared; ++index) add_input(index);
    std::string arrays;
    for (int index = 0; index < creator_.field_count; ++index) {
      const FerruleFieldInfo& field = creator_.fields[index];
      if (field.kind != FERRULE_FIELD_ARRAY) continue;
      arrays += std::string(arrays.empty() ? "" : ",") + field.name;
      inputs_.push_back({nullptr, field.type, 1});
      extents_.emplace_back(1);
    }
    plugin_ = attributes_.create(creator_, arrays);
  }

  // An unknown rank arrives as rank 0. So for an input that seems to be a scalar every rank is
  // tried, and only what holds for all of them is reported.
  void run() {
    if (doubtful_.size() > 1) return;
    std::vector<Output> agreed;
    for (int rank = 0; rank <= (doubtful_.empty() ? 0 : FERRULE_MAX_RANK); ++rank) {
      for (int index : doubtful_) extents_[index].resize(inputs_[index].rank = rank);
      std::vector<Output> found = outputs();
      if (agreed.empty()) agreed = found;
      for (size_t index = 0; index < found.size(); ++index) agreed[index].merge(found[index]);
    }
    for (size_t index = 0; index < agreed.size(); ++index)
      if (agreed[index].type) report(index, agreed[index]);
  }

 private:
  struct Extent {
    int64_t value = FERRULE_UNKNOWN;
    std::string symbol;
  };

  struct Output {
    int type;
    std::vector<Extent> shape;

    void merge(const Output& other) {
      if (type != other.type || shape.size() != other.shape.size()) type = FERRULE_ABSENT;
      for (size_t axis = 0; type && axis < shape.size(); ++axis)
        if (shape[axis].value != other.shape[axis].value ||
            shape[axis].symbol != other.shape[axis].symbol)
          shape[axis] = {};
    }
  };

  void add_input(int index) {
    FerruleTensor& tensor = inputs_.emplace_back();
    std::vector<Extent>& extents = extents_.emplace_back();
    ShapeInfo* info = nullptr;
    if (!succeeds(ShapeInferContext_GetInputTypeShape(context_, index, &info)) || !info) return;
    if (!get<int>(GetTensorElementType, info)) return;  // The node leaves it out.
    tensor = describe(info);
    Name symbols[FERRULE_MAX_RANK] = {};
    require(GetSymbolicDimensions(info, symbols, tensor.rank));
    for (int axis = 0; axis < tensor.rank; ++axis)
      extents.push_back({tensor.shape[axis] < 0 ? FERRULE_UNKNOWN : tensor.shape[axis],
                         symbols[axis] ? symbols[axis] : ""});
    if (!tensor.rank) doubtful_.push_back(index);
  }

  // Nothing, if the plugin does not take inputs of these ranks.
  std::vector<Output> outputs() const {
    const FerruleShapeRules* rules;
    if (ferrule_library()->shape_rules(plugin_.get(), inputs_.data(), int(inputs_.size()), &rules))
      return {};
    std::vector<Extent> values;
    for (const FerruleNode* node = rules->nodes; node < rules->nodes + rules->node_count; ++node)
      values.push_back(
          node->operation == FERRULE_CONSTANT       ? Extent{node->a}
          : node->operation == FERRULE_INPUT_EXTENT ? extents_[node->a][node->b]
          : node->operation < FERRULE_CONSTANT
              ? Extent{fold(node->operation, values[node->a].value, values[node->b].value)}
              : Extent{});
    std::vector<Output> found;
    for (int index = 0; index < creator_.output_count; ++index) {
      const FerruleOutputRule& rule = rules->outputs[index];
      found.push_back({rule.type});
      for (int axis = 0; axis < rule.rank; ++axis)
        found.back().shape.push_back(values[rule.shape[axis]]);
    }
    return found;
  }

  static int64_t fold(int64_t operation, int64_t a, int64_t b) {
    if (a == FERRULE_UNKNOWN || b == FERRULE_UNKNOWN) return FERRULE_UNKNOWN;
    return Rules::apply(operation, {a, a}, {b, b}).high;
  }

  void report(size_t index, Output& output) const {
    // Extents with one name are taken to be equal, so each unknown one needs its own. The counter's
    // address keeps them apart from another library's.
    static std::atomic<uint64_t> unknowns;
    int64_t values[FERRULE_MAX_RANK];
    Name symbols[FERRULE_MAX_RANK];
    for (size_t axis = 0; axis < output.shape.size(); ++axis) {
      auto& [value, symbol] = output.shape[axis];
      if (value < 0 && symbol.empty())
        symbol =
            "ferrule_" + std::to_string(uintptr_t(&unknowns)) + "_" + std::to_string(++unknowns);
      values[axis] = max<int64_t>(value, -1), symbols[axis] = symbol.c_str();
    }
    Owned<ShapeInfo> info(get<ShapeInfo*>(CreateTensorTypeAndShapeInfo));
    require(SetTensorElementType(info.get(), type_table[output.type].onnx_code));
    require(SetDimensions(info.get(), values, output.shape.size()));
    require(SetSymbolicDimensions(info.get(), symbols, output.shape.size()));
    // This fails for an output that the node leaves out.
    succeeds(ShapeInferContext_SetOutputTypeShape(context_, index, info.get()));
  }

  InferContext* context_;
  GraphAttributes attributes_;
  const FerruleCreator& creator_;
  Owned<FerrulePlugin> plugin_;
  std::vector<FerruleTensor> inputs_;
  std::vector<std::vector<Extent>> extents_;
  std::vector<int> doubtful_;
};

}  // namespace fr::ort
