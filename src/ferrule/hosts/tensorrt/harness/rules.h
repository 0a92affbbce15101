// Asks a plugin for its outputs, and records the answer as Ferrule's shape rules.
#pragma once

#include <deque>

#include "hosts/tensorrt/harness/object.h"

namespace fr::tensorrt {

inline int64_t shape_value(const FerruleTensor& tensor, int64_t index) {
  if (!tensor.data) refuse("the values of a shape input are needed, but were not given");
  if (tensor.type == FERRULE_INT32) return static_cast<const int32_t*>(tensor.data)[index];
  return static_cast<const int64_t*>(tensor.data)[index];
}

// Which of Ferrule's inputs TensorRT would pass as tensors, and which as shape inputs.
struct Wiring {
  struct ShapeInput {
    int32_t position, length;
  };
  std::vector<int32_t> tensors;
  std::vector<ShapeInput> shapes;
  std::string input_types;  // Set when an input is absent before one that is present.

  Wiring(const FerruleCreator& creator, const FerruleTensor* inputs, int32_t count) {
    std::string marks;
    for (int32_t i = 0; i < count; ++i) {
      bool declared = i < creator.input_count;
      if (inputs[i].type == FERRULE_ABSENT) {
        marks += "absent,";
        continue;
      }
      checked_rank(inputs[i].rank);
      if (declared && marks.find("absent") != marks.npos) input_types = marks;
      marks += "any,";
      if (declared && creator.inputs[i].shape_length)
        shapes.push_back({i, creator.inputs[i].shape_length});
      else
        tensors.push_back(i);
    }
    for (auto [position, length] : shapes) {
      const FerruleTensor& input = inputs[position];
      if ((input.type != FERRULE_INT32 && input.type != FERRULE_INT64) ||
          element_count(input) != length)
        refuse("the shape input `", creator.inputs[position].name, "` takes ", length,
               " values of int32 or int64");
    }
  }
};

class RecordedRules final : nv::apiv::VExprBuilder {
 public:
  // Extents on which `low` and `high` agree are constants, as in TensorRT, unless `symbolic`.
  RecordedRules(nv::IPluginV3OneBuild& plugin, const Wiring& wiring, int32_t output_count,
                const FerruleTensor* low, const FerruleTensor* high, bool symbolic)
      : outputs_(output_count, FerruleOutputRule{0, 0, {}, -1, -1}) {
    auto unknown = [&](int64_t operation, int32_t input, int32_t index, auto read) {
      if (!symbolic && read(low[input]) == read(high[input])) return constant(read(low[input]));
      return add({operation, input, index}, false);
    };
    std::vector<nv::DataType> types, output_types(output_count);
    std::vector<nv::DimsExprs> shapes, values, output_shapes(output_count);
    for (int32_t i : wiring.tensors) {
      types.push_back(to_tensorrt(low[i].type));
      nv::DimsExprs& dims = shapes.emplace_back(nv::DimsExprs{low[i].rank, {}});
      for (int32_t axis = 0; axis < dims.nbDims; ++axis)
        dims.d[axis] =
            unknown(FERRULE_INPUT_EXTENT, i, axis, [&](auto& t) { return t.shape[axis]; });
    }
    for (auto [i, count] : wiring.shapes) {
      nv::DimsExprs& dims = values.emplace_back(nv::DimsExprs{count, {}});
      for (int32_t k = 0; k < count; ++k)
        dims.d[k] = unknown(FERRULE_INPUT_VALUE, i, k, [&](auto& t) { return shape_value(t, k); });
    }
    nv::IExprBuilder handle;
    handle.impl = this;
    expect_success(
        plugin.getOutputDataTypes(output_types.data(), output_count, types.data(), types.size()),
        "getOutputDataTypes");
    expect_success(
        plugin.getOutputShapes(shapes.data(), shapes.size(), values.data(), values.size(),
                               output_shapes.data(), output_count, handle),
        "getOutputShapes");
    for (int32_t i = 0; i < output_count; ++i)
      record(outputs_[i], output_types[i], output_shapes[i]);
    rules_ = {static_cast<int32_t>(nodes_.size()), nodes_.data(), outputs_.data()};
  }

  RecordedRules(const RecordedRules&) = delete;
  const FerruleShapeRules& get() const { return rules_; }

  // What `infer` of Ferrule's ABI gives.
  void evaluate(const FerruleTensor* low, const FerruleTensor* high, const int64_t* sizes,
                FerruleInferred* most, FerruleTensor* least) const {
    std::vector<Range> values;
    for (auto [operation, a, b] : nodes_) {
      if (operation == FERRULE_CONSTANT)
        values.push_back({a, a});
      else if (operation == FERRULE_INPUT_EXTENT)
        values.push_back({low[a].shape[b], high[a].shape[b]});
      else if (operation == FERRULE_INPUT_VALUE)
        values.push_back({shape_value(low[a], b), shape_value(high[a], b)});
      else if (operation != FERRULE_SIZE)
        values.push_back(Rules::apply(operation, values[a], values[b]));
      else
        values.push_back(size_range(a, values[outputs_[a].upper].high, sizes));
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const FerruleOutputRule& rule = outputs_[i];
      most[i] = {least[i] = {nullptr, rule.type, rule.rank, {}, 0}, 0, 0, 0};
      for (int32_t axis = 0; axis < rule.rank; ++axis) {
        least[i].shape[axis] = std::max<int64_t>(values[rule.shape[axis]].low, 0);
        most[i].tensor.shape[axis] = values[rule.shape[axis]].high;
        most[i].dependent_axes |= expressions_[rule.shape[axis]].depends_on_data << axis;
      }
      if (element_count(most[i].tensor) < 0)
        refuse("output ", i, " would have the shape ",
               shape_text(most[i].tensor.shape, rule.rank).text, ", which no tensor can");
      if (rule.upper >= 0)
        most[i].upper = values[rule.upper].high, most[i].optimum = values[rule.optimum].high;
    }
  }

 private:
  struct Expression final : nv::apiv::VDimensionExpr {
    FerruleNode node;
    bool depends_on_data;
    nv::IDimensionExpr handle;

    bool isConstant() const override { return node.operation == FERRULE_CONSTANT; }
    int64_t getConstantValue() const override { return isConstant() ? node.a : INT64_MIN; }
    bool isSizeTensor() const override { return node.operation == FERRULE_SIZE; }
  };

  std::deque<Expression> expressions_;
  std::vector<FerruleNode> nodes_;
  std::vector<FerruleOutputRule> outputs_;
  FerruleShapeRules rules_;

  static Range size_range(int64_t output, int64_t upper, const int64_t* sizes) {
    if (!sizes || sizes[output] == FERRULE_UNKNOWN) return {0, upper};
    if (sizes[output] < 0 || sizes[output] > upper)
      raise(FERRULE_OVERFLOW, "output ", output, ", a size tensor, is ", sizes[output],
            ", outside its bounds of 0 and ", upper);
    return {sizes[output], sizes[output]};
  }

  const nv::IDimensionExpr* add(FerruleNode node, bool depends_on_data) {
    Expression& expression = expressions_.emplace_back();
    expression.node = nodes_.emplace_back(node);
    expression.depends_on_data = depends_on_data;
    expression.handle.impl = &expression;
    return &expression.handle;
  }

  // -1 for a pointer that is not one of ours, which is then never followed.
  int32_t index_of(const nv::IDimensionExpr* handle) const {
    for (int32_t i = expressions_.size(); i--;)
      if (&expressions_[i].handle == handle) return i;
    return -1;
  }

  void record(FerruleOutputRule& rule, nv::DataType type, const nv::DimsExprs& shape) {
    rule.type = from_tensorrt(type);
    if (!rule.type) refuse("an output has a type that TensorRT does not allow on a plugin");
    rule.rank = checked_rank(shape.nbDims);
    for (int32_t axis = 0; axis < rule.rank; ++axis)
      if ((rule.shape[axis] = index_of(shape.d[axis])) < 0)
        refuse("its `getOutputShapes` left an extent unset");
    if (rule.upper >= 0 &&
        (rule.rank || (rule.type != FERRULE_INT32 && rule.type != FERRULE_INT64)))
      refuse("a size tensor must be an int32 or int64 of rank 0");
  }

  const nv::IDimensionExpr* constant(int64_t value) override {
    return add({FERRULE_CONSTANT, value, 0}, false);
  }

  const nv::IDimensionExpr* operation(int32_t operation, const nv::IDimensionExpr& first,
                                      const nv::IDimensionExpr& second) override {
    int32_t a = index_of(&first), b = index_of(&second);
    if (operation < FERRULE_SUM || operation > FERRULE_CEIL_DIVIDE || a < 0 || b < 0)
      return nullptr;
    const Expression &left = expressions_[a], &right = expressions_[b];
    if (left.isConstant() && right.isConstant())
      return constant(fold(operation, left.node.a, right.node.a));
    return add({operation, a, b}, left.depends_on_data || right.depends_on_data);
  }

  const nv::IDimensionExpr* declareSizeTensor(int32_t output, const nv::IDimensionExpr& opt,
                                              const nv::IDimensionExpr& upper) override {
    int32_t optimum = index_of(&opt), bound = index_of(&upper);
    if (output < 0 || output >= length(outputs_) || optimum < 0 || bound < 0 ||
        outputs_[output].upper >= 0 || expressions_[optimum].depends_on_data)
      return nullptr;
    outputs_[output].optimum = optimum;
    outputs_[output].upper = bound;
    return add({FERRULE_SIZE, output, 0}, true);
  }
};

}  // namespace fr::tensorrt
