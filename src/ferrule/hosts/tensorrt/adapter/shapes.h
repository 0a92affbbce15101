// Translates shapes between TensorRT and a plugin.
#pragma once

#include "hosts/tensorrt/adapter/shape_values.h"
#include "hosts/tensorrt/adapter/signature.h"

namespace fr::tensorrt {

inline void set_shape(FerruleTensor& tensor, const nv::Dims& dims) {
  tensor.rank = checked_rank(dims.nbDims);
  std::copy_n(dims.d, tensor.rank, tensor.shape);
}

inline int32_t accepted_type(const Port& port, nv::DataType given) {
  int32_t type = from_tensorrt(given);
  if (port.accepts(type)) return type;
  refuse("the input `", port.info.name, "` takes ", port.accepted(), ", but got ",
         type ? type_name(type) : "a type that TensorRT does not allow on plugins",
         "; add a Cast before the plugin");
}

// A layer's inputs at one set of shapes, as the plugin takes them.
class Inputs {
 public:
  Tensors tensors;

  Inputs() = default;
  Inputs(Inputs&&) = default;  // A copy would point at its source's values.
  Inputs& operator=(Inputs&&) = default;

  // `type` and `dims` describe the layer's input tensor of a given index.
  template <class TypeOf, class DimsOf>
  Inputs(const std::vector<Port>& ports, TypeOf type, DimsOf dims)
      : tensors(blank_inputs(ports)), values_(ports.size()) {
    for (size_t i = 0; i < ports.size(); ++i) {
      if (ports[i].source != Port::kTensor) continue;
      tensors[i].type = accepted_type(ports[i], type(ports[i].index));
      set_shape(tensors[i], dims(ports[i].index));
    }
  }

  const FerruleShapeRules& rules(FerrulePlugin* plugin) const {
    const FerruleShapeRules* rules;
    check(library().shape_rules(plugin, tensors.data(), tensors.size(), &rules));
    return *rules;
  }

  // Gives shape inputs their data. `output_dims` describes the output of a given index.
  template <class DimsOf>
  void recover_values(const FerruleShapeRules& rules, const std::vector<Port>& ports,
                      const ConstantValues& constants, int32_t output_count, DimsOf output_dims) {
    if (std::none_of(ports.begin(), ports.end(),
                     [](auto& port) { return port.source == Port::kShape; }))
      return;
    ValueSolver solver(rules, tensors, constants.get());
    for (int32_t round = 0; round < ValueSolver::kRounds; ++round)
      for (int32_t i = 0; i < output_count; ++i)
        for (int32_t axis = 0; axis < rules.outputs[i].rank; ++axis)
          solver.learn(rules.outputs[i].shape[axis], output_dims(i).d[axis], round);
    for (size_t i = 0; i < ports.size(); ++i) {
      if (ports[i].source != Port::kShape) continue;
      for (int32_t k = 0; k < ports[i].info.shape_length; ++k) {
        int64_t value = solver.value(i, k, ports[i].info.name);
        if (tensors[i].type == FERRULE_INT64)
          values_[i].wide[k] = value;
        else
          values_[i].narrow[k] = static_cast<int32_t>(value);
      }
      tensors[i].data = &values_[i];
    }
  }

 private:
  union Values {
    int64_t wide[nv::kMaxDims];
    int32_t narrow[nv::kMaxDims];
  };
  std::vector<Values> values_;
};

// Replays a plugin's shape rules on TensorRT's expression builder.
class ShapeReplay {
 public:
  ShapeReplay(const FerruleShapeRules& rules, const std::vector<Port>& ports,
              const nv::DimsExprs* inputs, const nv::DimsExprs* shape_inputs,
              nv::IExprBuilder& builder)
      : rules_(rules),
        ports_(ports),
        inputs_(inputs),
        shape_inputs_(shape_inputs),
        builder_(*builder.impl),
        expressions_(rules.node_count) {}

  void write(nv::DimsExprs* outputs, int32_t count) {
    sizes_.assign(count, nullptr);
    for (int32_t i = 0; i < count; ++i) {
      const FerruleOutputRule& rule = rules_.outputs[i];
      outputs[i].nbDims = rule.rank;
      for (int32_t axis = 0; axis < rule.rank; ++axis) outputs[i].d[axis] = &node(rule.shape[axis]);
    }
  }

 private:
  using Expression = const nv::IDimensionExpr;
  const FerruleShapeRules& rules_;
  const std::vector<Port>& ports_;
  const nv::DimsExprs *inputs_, *shape_inputs_;
  nv::apiv::VExprBuilder& builder_;
  std::vector<Expression*> expressions_, sizes_;

  // Only one that an extent uses is declared: for each, TensorRT waits for the GPU in every run.
  Expression* size_of(int32_t output) {
    const FerruleOutputRule& rule = rules_.outputs[output];
    if (!sizes_[output])
      sizes_[output] = builder_.declareSizeTensor(output, node(rule.optimum), node(rule.upper));
    return sizes_[output];
  }

  Expression& node(int64_t index) {
    if (!expressions_[index]) expressions_[index] = build(rules_.nodes[index]);
    return made(expressions_[index]);
  }

  Expression* build(const FerruleNode& rule) {
    switch (rule.operation) {
      case FERRULE_CONSTANT:
        return builder_.constant(rule.a);
      case FERRULE_INPUT_EXTENT:
        if (ports_[rule.a].source == Port::kShape)
          return builder_.constant(ports_[rule.a].info.shape_length);
        return inputs_[ports_[rule.a].index].d[rule.b];
      case FERRULE_INPUT_VALUE:
        return shape_inputs_[ports_[rule.a].index].d[rule.b];
      case FERRULE_SIZE:
        return size_of(rule.a);
      case FERRULE_FLOOR_DIVIDE:
      case FERRULE_CEIL_DIVIDE:
        return &quotient(rule);
      default:
        return builder_.operation(rule.operation, node(rule.a), node(rule.b));
    }
  }

  // In a shape rule, dividing by 0 gives 0. TensorRT gives it no meaning.
  Expression& quotient(const FerruleNode& rule) {
    Expression &dividend = node(rule.a), &divisor = node(rule.b);
    if (divisor.impl->isConstant())
      return divisor.impl->getConstantValue() ? apply(rule.operation, dividend, divisor) : divisor;
    Expression &zero = made(builder_.constant(0)), &one = made(builder_.constant(1));
    // From the first form TensorRT can tell by ranges alone that the divisor is not 0.
    Expression& safe = is_never_negative(rule.b)
                           ? apply(FERRULE_MAX, divisor, one)
                           : apply(FERRULE_SUM, divisor, apply(FERRULE_EQUAL, divisor, zero));
    Expression& counts = apply(FERRULE_SUBTRACT, one, apply(FERRULE_EQUAL, divisor, zero));
    return apply(FERRULE_PRODUCT, apply(rule.operation, dividend, safe), counts);
  }

  bool is_never_negative(int64_t index) const {
    auto [operation, a, b] = rules_.nodes[index];
    if (operation == FERRULE_CONSTANT) return a >= 0;
    if (operation == FERRULE_SUBTRACT || operation == FERRULE_INPUT_VALUE) return false;
    return operation > FERRULE_CONSTANT || (is_never_negative(a) && is_never_negative(b));
  }

  Expression& apply(int32_t operation, Expression& a, Expression& b) {
    return made(builder_.operation(operation, a, b));
  }

  static Expression& made(Expression* expression) {
    if (!expression) refuse("TensorRT refused a part of an output's shape");
    return *expression;
  }
};

}  // namespace fr::tensorrt
