#include "rules.h"

#include <string.h>

namespace fr {
namespace {

std::string type_list(uint64_t types) {
  std::string text;
  for (uint64_t rest = types; rest; rest &= rest - 1)
    text += std::string(rest == types       ? ""
                        : rest & (rest - 1) ? ", "
                                            : " or ") +
            type_name(ctz(rest));
  return types ? text : "left out";
}

}  // namespace

Rules::Rules(const Definition& definition, const Fields& fields, const FerruleTensor* inputs,
             int count)
    : definition_(definition), fields_(fields) {
  check_inputs(inputs, count);
  inputs_.assign(inputs, inputs + count);
  std::vector<int> nodes;
  decide(definition.validation, nodes);
  const Decision& leaf = decide(definition.shapes, nodes);
  for (const OutputFormula& output : leaf.outputs)
    add_output(output, nodes, definition.outputs[outputs_.size()].name);
  for (const Node& node : nodes_) plain_nodes_.push_back({node.operation, node.a, node.b});
  for (const Tactic& tactic : definition.tactics) {
    try {
      Rules(*this).decide(tactic.applies, nodes);
      tactics_.push_back(&tactic);
    } catch (const Failure&) {  // Its condition does not hold.
    }
  }
}

void Rules::validate(const Definition& definition, const Fields& fields) {
  // Arrays that come as inputs are checked when they arrive.
  if (!fields.constant_inputs.empty()) return;
  std::vector<int> nodes;
  try {
    Rules(definition, fields).decide(definition.validation, nodes);
  } catch (const Failure&) {
    throw Failure{FERRULE_BAD_FIELD};
  }
}

void Rules::check_count(const FerruleTensor* inputs, int count) const {
  const int declared = count - int(fields_.constant_inputs.size());
  if (definition_.is_variadic && (inputs || !count)) {
    const int others = definition_.input_count - 1 + int(fields_.constant_inputs.size());
    if (count <= others || count > FERRULE_MAX_TENSORS)
      check(fail(FERRULE_BAD_ARGUMENT, "it takes from 1 to %d tensors for `*%s`, but got %d",
                 FERRULE_MAX_TENSORS - others, definition_.input_at(FERRULE_MAX_TENSORS).name,
                 max(count - others, 0)));
  } else if (declared < 0 || declared > definition_.input_count || (count && !inputs)) {
    check(fail(FERRULE_BAD_ARGUMENT,
               "it takes %d inputs and %zu constant inputs, but got %d in all",
               definition_.input_count, fields_.constant_inputs.size(), count));
  }
}

void Rules::check_inputs(const FerruleTensor* inputs, int count) const {
  check_count(inputs, count);
  const int declared = count - int(fields_.constant_inputs.size());
  const int last = definition_.input_count - 1;
  for (int index = 0; index <= last || index < declared; ++index) {
    const FerruleInputInfo& info = definition_.input_at(index);
    const std::string name = name_of(index);
    if (index >= declared || inputs[index].type == FERRULE_ABSENT) {
      if (info.optional) continue;
      check(fail(FERRULE_BAD_ARGUMENT, "the input `%s` is missing", name.c_str()));
    }
    const FerruleTensor& input = inputs[index];
    if (uint32_t(input.type) > 63 || !(info.types >> input.type & 1))
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` must be %s, but is %s. Convert it first", name.c_str(),
                 type_list(info.types).c_str(), type_name(input.type)));
    if (int like = index > last ? last : info.like; like >= 0 && inputs[like].type != input.type)
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` must be %s like `%s`, but is %s. Convert it first",
                 name.c_str(), type_name(inputs[like].type), name_of(like).c_str(),
                 type_name(input.type)));
    if (uint32_t(input.rank) > FERRULE_MAX_RANK || (info.rank >= 0 && input.rank != info.rank))
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` must have %s%d axes, but has %d", name.c_str(),
                 info.rank < 0 ? "at most " : "", info.rank < 0 ? FERRULE_MAX_RANK : info.rank,
                 input.rank));
    if (index > last && input.rank != inputs[last].rank)
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` must have %d axes like `%s`, but has %d", name.c_str(),
                 inputs[last].rank, name_of(last).c_str(), input.rank));
  }
  for (int index = declared; index < count; ++index) {
    const FerruleFieldInfo& info = definition_.fields[fields_.constant_inputs[index - declared]];
    if (inputs[index].type != info.type || uint32_t(inputs[index].rank) > FERRULE_MAX_RANK)
      check(fail(FERRULE_BAD_ARGUMENT,
                 "the constant input `%s` must be %s with at most 8 axes, but is %s", info.name,
                 type_name(info.type), type_name(inputs[index].type)));
  }
}

bool Rules::matches(const FerruleTensor* inputs, int count) const {
  if (count != int(inputs_.size()) || (count && !inputs)) return false;
  for (int index = 0; index < count; ++index)
    if (inputs[index].type != inputs_[index].type ||
        (inputs[index].type && inputs[index].rank != inputs_[index].rank))
      return false;
  return true;
}

int Rules::position_of(int slot) const {
  const int declared = declared_count();
  if (slot < definition_.first_output_slot())
    return slot < declared && inputs_[slot].type ? slot : -1;
  int constant = fields_.constant_position(slot - definition_.first_field_slot());
  return constant < 0 ? -1 : declared + constant;
}

std::string Rules::name_of(int slot) const {
  if (slot < definition_.first_output_slot()) {
    const int part = definition_.is_variadic ? slot - (definition_.input_count - 1) : -1;
    return definition_.input_at(slot).name + (part < 0 ? "" : "[" + std::to_string(part) + "]");
  }
  int field = slot - definition_.first_field_slot();
  return field < 0 ? definition_.outputs[slot - definition_.first_output_slot()].name
                   : definition_.fields[field].name;
}

std::vector<int64_t> Rules::variant_key(int tactic) const {
  std::vector<int64_t> key{tactic};
  for (int slot = 0; slot < definition_.input_count; ++slot)
    key.push_back(position_of(slot) < 0 ? FERRULE_ABSENT : inputs_[slot].type);
  for (const FerruleOutputRule& output : outputs_) key.push_back(output.type);
  for (const FieldValue& value : fields_.values)
    if (value.choice >= 0) key.push_back(value.choice);
  return key;
}

Rules Rules::with_workspace(const Formula& formula, int multiprocessors) const {
  Rules extended(*this);
  extended.multiprocessors_ = multiprocessors;
  extended.workspace_node_ = extended.expand(formula).back();
  return extended;
}

const Decision& Rules::decide(const Decision& decision, std::vector<int>& nodes) {
  nodes = expand(decision.formula);
  if (decision.branches.empty()) return decision;
  size_t branch = 0;
  while (branch < decision.cases.size() && decision.cases[branch] != nodes_[nodes.back()].a)
    ++branch;
  return decide(decision.branches[branch], nodes);
}

void Rules::add_output(const OutputFormula& output, const std::vector<int>& nodes,
                       const char* name) {
  std::vector<int> shape;
  for (const OutputFormula::Axes& axes : output.shape) {
    if (axes.slot < 0)
      shape.push_back(nodes[axes.start]);
    else
      for (int extent :
           slice_of(axes.slot, nodes_[nodes[axes.start]].a, nodes_[nodes[axes.stop]].a))
        shape.push_back(extent);
  }
  if (shape.size() > FERRULE_MAX_RANK)
    check(fail(FERRULE_BAD_ARGUMENT, "`%s` would have %zu axes, and the most is 8", name,
               shape.size()));
  FerruleOutputRule rule{output.type, int(shape.size()), {}, -1, -1};
  std::copy(shape.begin(), shape.end(), rule.shape);
  if (output.upper >= 0) rule.upper = nodes[output.upper], rule.optimum = nodes[output.optimum];
  outputs_.push_back(rule);
}

std::vector<int> Rules::shape_of(int slot) {
  std::vector<int> shape;
  if (int position = position_of(slot); position >= 0)
    for (int axis = 0; axis < inputs_[position].rank; ++axis)
      shape.push_back(add({FERRULE_INPUT_EXTENT, position, axis}));
  if (slot < definition_.first_output_slot()) return shape;
  if (slot < definition_.first_field_slot()) {
    const FerruleOutputRule& output = outputs_[slot - definition_.first_output_slot()];
    for (int axis = 0; axis < output.rank; ++axis)
      shape.push_back(depends_on_size_[output.shape[axis]] ? add({op_bound, output.shape[axis]})
                                                           : output.shape[axis]);
    return shape;
  }
  int length = constant(position_of(slot) < 0 ? field_at(slot).length : 1);
  for (int extent : shape) length = add({FERRULE_PRODUCT, length, extent});
  return {length};
}

std::vector<int> Rules::slice_of(int slot, int64_t start, int64_t stop) {
  std::vector<int> shape = shape_of(slot);
  const int64_t rank = shape.size();
  auto clamp = [&](int64_t axis) {
    return max<int64_t>(0, min(axis < 0 ? axis + rank : axis, rank));
  };
  return {shape.begin() + clamp(start), shape.begin() + max(clamp(start), clamp(stop))};
}

// Folds what is constant, and finds what is already there.
int Rules::add(Node node) {
  bool depends = node.operation == FERRULE_SIZE;
  if (node.operation < FERRULE_CONSTANT) {
    auto is = [&](int64_t operand, int64_t value) {
      return is_constant(operand) && nodes_[operand].a == value;
    };
    if (is_constant(node.a) && is_constant(node.b)) {
      int64_t a = nodes_[node.a].a, b = nodes_[node.b].a;
      return constant(apply(node.operation, {a, a}, {b, b}).high);
    }
    if (node.operation <= FERRULE_PRODUCT) {
      int64_t identity = node.operation == FERRULE_PRODUCT;
      if (is(node.a, identity) || is(node.b, identity))
        return is(node.a, identity) ? node.b : node.a;
    }
    if (node.operation == FERRULE_EQUAL && node.a == node.b) return constant(1);
    depends = depends_on_size_[node.a] || depends_on_size_[node.b];
  }
  if (node.operation == op_select && is_constant(node.a)) return nodes_[node.a].a ? node.b : node.c;
  for (size_t index = 0; index < nodes_.size() && node.operation != op_unknown; ++index)
    if (!memcmp(&nodes_[index], &node, sizeof node)) return int(index);
  nodes_.push_back(node);
  depends_on_size_.push_back(depends);
  return int(nodes_.size()) - 1;
}

std::vector<int> Rules::expand(const Formula& formula) {
  std::vector<int> done;
  for (const Node& node : formula.nodes) done.push_back(expand_node(node, formula, done));
  return done;
}

int Rules::expand_node(const Node& node, const Formula& formula, const std::vector<int>& done) {
  const int slot = int(node.a);
  auto known = [&](int64_t operand) { return nodes_[done[operand]].a; };
  auto any_extent = [&] { return add({op_unknown, 0, max_elements}); };
  switch (node.operation) {
    case FERRULE_CONSTANT:
    case FERRULE_INPUT_VALUE:
    case op_unknown:
      return add(node);
    case FERRULE_SIZE:
      return add({FERRULE_SIZE, node.a, done[node.b]});
    case op_select:
      return add({op_select, done[node.a], done[node.b], done[node.c]});
    case op_extent: {
      if (!is_constant(done[node.b])) return any_extent();
      std::vector<int> shape = shape_of(slot);
      int64_t axis = known(node.b) + (known(node.b) < 0) * int64_t(shape.size());
      if (axis >= 0 && axis < int64_t(shape.size())) return shape[axis];
      if (node.c) return constant(1);
      throw Failure{fail(FERRULE_BAD_ARGUMENT, "`%s` needs an axis %lld, but has only %zu axes",
                         name_of(slot).c_str(), (long long)known(node.b), shape.size())};
    }
    case op_product: {
      if (!is_constant(done[node.b]) || !is_constant(done[node.c])) return any_extent();
      int total = constant(1);
      for (int extent : slice_of(slot, known(node.b), known(node.c)))
        total = add({FERRULE_PRODUCT, total, extent});
      return total;
    }
    case op_rank:
      return constant(shape_of(slot).size());
    case op_type:
      if (slot >= definition_.first_output_slot())
        return constant(outputs_[slot - definition_.first_output_slot()].type);
      return constant(position_of(slot) < 0 ? FERRULE_ABSENT : inputs_[slot].type);
    case op_field: {
      const FieldValue& value = field_at(slot);
      if (is_constant(done[node.b]) && known(node.b) >= 0 && known(node.b) < value.length)
        return constant(int64_t(min<long double>(value.number(known(node.b)), highest<int64_t>)));
      return add({op_unknown, lowest<int64_t>, highest<int64_t>});
    }
    case op_part_count:
      return constant(part_count());
    case op_like_first_part: {
      const int64_t start = known(node.b), stop = known(node.c);
      const std::vector<int> own = slice_of(slot, start, stop);
      const std::vector<int> first = slice_of(definition_.input_count - 1, start, stop);
      int all = constant(1);
      for (size_t axis = 0; axis < own.size(); ++axis)
        all = add({FERRULE_PRODUCT, all, add({FERRULE_EQUAL, own[axis], first[axis]})});
      return all;
    }
    case op_choice:
      return constant(field_at(slot).choice);
    case op_compare_float: {
      long double value = field_at(slot).number(0), other = bit_cast<double>(node.b);
      return constant(value < other ? -1 : value == other ? 0 : value > other ? 1 : 2);
    }
    case op_equals_text:
      return constant(formula.messages[node.b][0].text == (const char*)field_at(slot).data);
    // A host may lend the CPU any number of threads.
    case op_multiprocessors:
      return multiprocessors_ ? constant(multiprocessors_) : add({op_unknown, 1, max_cpu_threads});
    case op_require: {
      Requirement requirement{done[node.a], formula.messages[node.b]};
      for (MessagePart& part : requirement.message)
        if (part.kind == MessagePart::node) part.index = done[part.index];
      if (!is_constant(requirement.node)) {
        requirements_.push_back(std::move(requirement));
      } else if (!known(node.a)) {
        for (FerruleTensor& input : inputs_) input.data = nullptr;
        InputRange example{inputs_.data(), inputs_.data(), int(inputs_.size())};
        std::vector<Range> values(nodes_.size());
        evaluate(example, nullptr, values.data());
        refuse(requirement.message, example, values.data());
      }
      return done[node.a];
    }
    default:
      return add({node.operation, done[node.a], done[node.b]});
  }
}

}  // namespace fr
