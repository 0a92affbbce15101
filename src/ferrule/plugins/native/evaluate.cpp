// Evaluates rules in interval arithmetic, which is exact when the inputs' shapes are.
#include <algorithm>

#include "rules.h"

namespace fr {
namespace {

// Enough to pin down a peak along a few axes. Stopping early only loosens the bound.
constexpr int most_splits = 1024;

int64_t saturate(__int128 value) {
  return value > highest<int64_t>    ? highest<int64_t>
         : value < -highest<int64_t> ? -highest<int64_t>
                                     : int64_t(value);
}

Range hull(Range a, Range b) { return {min(a.low, b.low), max(a.high, b.high)}; }

template <class Function>
Range corners(Range a, Range b, Function function) {
  auto at = [&](int64_t x, int64_t y) {
    int64_t value = saturate(function(x, y));
    return Range{value, value};
  };
  if (a.low == a.high && b.low == b.high) return at(a.low, b.low);
  return hull(hull(at(a.low, b.low), at(a.low, b.high)),
              hull(at(a.high, b.low), at(a.high, b.high)));
}

Range quotient(Range a, Range b, int64_t (*divide)(int64_t, int64_t)) {
  if (b.low > 0 || b.high < 0) return corners(a, b, divide);
  Range result{0, 0};  // Dividing by zero gives zero.
  if (b.high > 0) result = hull(result, corners(a, {1, b.high}, divide));
  return b.low < 0 ? hull(result, corners(a, {b.low, -1}, divide)) : result;
}

int64_t element(const FerruleTensor& tensor, int64_t index) {
  if (!tensor.data) return 0;
  return tensor.type == FERRULE_INT32 ? ((const int32_t*)tensor.data)[index]
                                      : ((const int64_t*)tensor.data)[index];
}

std::string range_text(Range range) {
  return std::to_string(range.low) +
         (range.low == range.high ? "" : ".." + std::to_string(range.high));
}

}  // namespace

Range Rules::apply(int64_t operation, Range a, Range b) {
  switch (operation) {
    case FERRULE_SUM:
      return {saturate(__int128(a.low) + b.low), saturate(__int128(a.high) + b.high)};
    case FERRULE_SUBTRACT:
      return {saturate(__int128(a.low) - b.high), saturate(__int128(a.high) - b.low)};
    case FERRULE_PRODUCT:
      return corners(a, b, [](int64_t x, int64_t y) { return __int128(x) * y; });
    case FERRULE_MAX:
      return {max(a.low, b.low), max(a.high, b.high)};
    case FERRULE_MIN:
      return {min(a.low, b.low), min(a.high, b.high)};
    case FERRULE_EQUAL:
      return {a.low == b.high && a.high == b.low, a.low <= b.high && b.low <= a.high};
    case FERRULE_LESS:
      return {a.high < b.low, a.low < b.high};
    case FERRULE_FLOOR_DIVIDE:
      return quotient(a, b, [](int64_t x, int64_t y) { return floordiv(x, y); });
    default:
      return quotient(a, b, [](int64_t x, int64_t y) { return ceildiv(x, y); });
  }
}

void Rules::evaluate(InputRange inputs, const int64_t* sizes, Range* values) const {
  Range* value = values;
  for (const auto& [operation, a, b, c] : nodes_) {
    switch (operation) {
      case FERRULE_CONSTANT:
        *value = {a, a};
        break;
      case FERRULE_INPUT_EXTENT:
        *value = {inputs.low[a].shape[b], inputs.high[a].shape[b]};
        break;
      case FERRULE_INPUT_VALUE:
        *value = {element(inputs.low[a], b), element(inputs.high[a], b)};
        break;
      case FERRULE_SIZE:
        *value = sizes && sizes[a] != FERRULE_UNKNOWN ? Range{sizes[a], sizes[a]}
                                                      : Range{0, max<int64_t>(values[b].high, 0)};
        break;
      case op_unknown:
        *value = {a, b};
        break;
      case op_bound:
        *value = {inputs.low == inputs.high ? values[a].high : 0, values[a].high};
        break;
      case op_select:
        *value = values[a].low > 0     ? values[b]
                 : values[a].high <= 0 ? values[c]
                                       : hull(values[b], values[c]);
        break;
      default:
        *value = apply(operation, values[a], values[b]);
    }
    ++value;
  }
}

void Rules::refuse(const Message& message, InputRange inputs, const Range* values) const {
  std::string text;
  for (const MessagePart& part : message) {
    if (part.kind == MessagePart::literal) {
      text += part.text;
    } else if (part.kind == MessagePart::node) {
      text += range_text(values[part.index]);
    } else if (int position = position_of(part.index); position >= 0) {
      text += shape_text(inputs.high[position].shape, inputs.high[position].rank).text;
    } else {
      text += field_at(part.index).shown();
    }
  }
  throw Failure{fail(FERRULE_BAD_ARGUMENT, "%s", text.c_str())};
}

void Rules::check_extents(InputRange inputs) const {
  if (inputs.low != inputs.high && !matches(inputs.low, inputs.count))
    check(fail(FERRULE_BAD_ARGUMENT, "the two ends of a range of shapes differ in type or rank"));
  for (int index = 0; index < inputs.count; ++index) {
    const FerruleTensor &low = inputs.low[index], &high = inputs.high[index];
    if (high.type == FERRULE_ABSENT) continue;
    bool is_ordered = element_count(high) >= 0;
    for (int axis = 0; axis < high.rank; ++axis)
      is_ordered &= 0 <= low.shape[axis] && low.shape[axis] <= high.shape[axis];
    if (!is_ordered)
      check(fail(FERRULE_BAD_ARGUMENT, "input %d cannot have shapes from %s to %s", index,
                 shape_text(low.shape, low.rank).text, shape_text(high.shape, high.rank).text));
    int length = index < definition_.input_count && position_of(index) >= 0
                     ? definition_.inputs[index].shape_length
                     : 0;
    if (length &&
        (element_count(low) != length || element_count(high) != length || !low.data || !high.data))
      check(fail(FERRULE_BAD_ARGUMENT,
                 "the shape input `%s` must hold %d integers in host memory, but has shape %s",
                 name_of(index).c_str(), length, shape_text(high.shape, high.rank).text));
  }
}

void Rules::infer(InputRange inputs, const int64_t* sizes, FerruleInferred* outputs,
                  FerruleTensor* least) const {
  check_extents(inputs);
  auto* values = (Range*)__builtin_alloca(nodes_.size() * sizeof(Range));
  evaluate(inputs, sizes, values);
  for (const Requirement& requirement : requirements_)
    if (values[requirement.node].high <= 0) refuse(requirement.message, inputs, values);
  for (size_t index = 0; index < outputs_.size(); ++index) {
    const FerruleOutputRule& rule = outputs_[index];
    const char* name = definition_.outputs[index].name;
    FerruleInferred& output = outputs[index] = {{nullptr, rule.type, rule.rank}};
    if (least) least[index] = output.tensor;
    for (int axis = 0; axis < rule.rank; ++axis) {
      output.tensor.shape[axis] = values[rule.shape[axis]].high;
      output.dependent_axes |= depends_on_size_[rule.shape[axis]] << axis;
      if (least) least[index].shape[axis] = max<int64_t>(values[rule.shape[axis]].low, 0);
    }
    if (rule.upper < 0) continue;
    output.upper = max<int64_t>(values[rule.upper].high, 0);
    output.optimum = max<int64_t>(min(values[rule.optimum].high, output.upper), 0);
    if (rule.type == FERRULE_INT32 && output.upper > highest<int32_t>)
      check(fail(FERRULE_BAD_ARGUMENT,
                 "`%s` is int32, but may reach %lld. Use int64, or a smaller input", name,
                 (long long)output.upper));
    if (sizes && sizes[index] != FERRULE_UNKNOWN &&
        (sizes[index] < 0 || sizes[index] > output.upper))
      check(fail(FERRULE_OVERFLOW,
                 "the size tensor `%s` is %lld, outside its bounds of 0 and %lld. "
                 "A kernel must write it in every call, even for an empty input",
                 name, (long long)sizes[index], (long long)output.upper));
  }
  for (size_t index = 0; index < outputs_.size(); ++index)
    if (const FerruleTensor& tensor = outputs[index].tensor; element_count(tensor) < 0)
      check(fail(FERRULE_BAD_ARGUMENT, "`%s` would have the shape %s, which no tensor can",
                 definition_.outputs[index].name, shape_text(tensor.shape, tensor.rank).text));
}

// Intervals overestimate, so the box of shapes with the highest bound is halved again and again.
int64_t Rules::exact_value(InputRange inputs, int64_t otherwise) const {
  auto* values = (Range*)__builtin_alloca(nodes_.size() * sizeof(Range));
  evaluate(inputs, nullptr, values);
  const Range value = values[workspace_node_];
  return value.low == value.high ? value.low : otherwise;
}

int64_t Rules::most_workspace(InputRange inputs) const {
  check_extents(inputs);
  auto* values = (Range*)__builtin_alloca(nodes_.size() * sizeof(Range));
  auto bound = [&](InputRange range) {
    evaluate(range, nullptr, values);
    return values[workspace_node_].high;
  };
  int64_t most = bound(inputs);
  if (inputs.low != inputs.high && values[workspace_node_].low < most) {
    struct Box {
      int64_t bytes;
      std::vector<FerruleTensor> low, high;
      bool operator<(const Box& other) const { return bytes < other.bytes; }
    };
    std::vector<Box> boxes{
        {most, {inputs.low, inputs.low + inputs.count}, {inputs.high, inputs.high + inputs.count}}};
    for (int split = 0; split < most_splits; ++split) {
      // The axis whose ends are furthest apart by ratio, since sizes multiply.
      const Node* widest = nullptr;
      double widest_ratio = 1;
      for (const Node& node : nodes_) {
        if (node.operation != FERRULE_INPUT_EXTENT) continue;
        double ratio = (boxes[0].high[node.a].shape[node.b] + 1.0) /
                       (boxes[0].low[node.a].shape[node.b] + 1.0);
        if (ratio > widest_ratio) widest = &node, widest_ratio = ratio;
      }
      if (!widest) break;
      std::pop_heap(boxes.begin(), boxes.end());
      Box halves[] = {boxes.back(), boxes.back()};
      boxes.pop_back();
      int64_t &top = halves[0].high[widest->a].shape[widest->b],
              &bottom = halves[1].low[widest->a].shape[widest->b];
      top = (top + bottom) / 2;
      bottom = top + 1;
      for (Box& half : halves) {
        half.bytes = bound({half.low.data(), half.high.data(), inputs.count});
        boxes.push_back(std::move(half));
        std::push_heap(boxes.begin(), boxes.end());
      }
    }
    most = boxes[0].bytes;
  }
  if (most >= max_elements)
    check(fail(FERRULE_BAD_ARGUMENT,
               "its workspace has no bound. Size it from shapes and fields in integers and without "
               "a loop, or cap it with min()"));
  return most;
}

}  // namespace fr
