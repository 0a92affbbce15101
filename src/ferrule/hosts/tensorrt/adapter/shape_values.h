// Finds the values of shape inputs, which TensorRT shows to `getOutputShapes` and to nothing else.
#pragma once

#include <mutex>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

inline size_t place_of(int64_t input, int64_t element) { return input * nv::kMaxDims + element; }

// Those that were the same constant whenever the builder asked. They are stored in the engine.
class ConstantValues {
 public:
  explicit ConstantValues(std::vector<int64_t> values) : values_(std::move(values)) {}

  void observe(std::vector<int64_t> seen) {
    std::lock_guard lock(mutex_);
    for (size_t i = 0; i < seen.size() && i < values_.size(); ++i)
      if (seen[i] != values_[i]) seen[i] = FERRULE_UNKNOWN;
    values_ = std::move(seen);
  }

  std::vector<int64_t> get() const {
    std::lock_guard lock(mutex_);
    return values_;
  }

 private:
  mutable Mutex mutex_;
  std::vector<int64_t> values_;
};

// Works the others out from the outputs' extents. Only shape rules read a shape input, so any
// value that gives the right extents serves, and the library checks that it does.
class ValueSolver {
 public:
  // The first takes only extents that are a value itself, which leave no room for doubt.
  static constexpr int32_t kRounds = 3;

  ValueSolver(const FerruleShapeRules& rules, const Tensors& inputs, std::vector<int64_t> known)
      : rules_(rules), inputs_(inputs), values_(std::move(known)) {
    values_.resize(place_of(inputs.size(), 0), FERRULE_UNKNOWN);
  }

  void learn(int32_t node, int64_t extent, int32_t round) {
    if (!round && rules_.nodes[node].operation != FERRULE_INPUT_VALUE) return;
    int64_t* unknown = nullptr;
    if (!has_one_unknown(node, &unknown) || !unknown) return;
    auto at = [&](int64_t value) { return *unknown = value, evaluate(node); };
    // Negative values come last: padding may be one, but most are sizes or divisors.
    for (auto [low, high] : {Range{1, INT32_MAX}, Range{INT32_MIN, 0}}) {
      bool rises = at(low) <= at(high);
      while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (rises ? at(middle) < extent : at(middle) > extent)
          low = middle + 1;
        else
          high = middle;
      }
      if (at(low) == extent) return;
    }
    *unknown = FERRULE_UNKNOWN;
  }

  int64_t value(int32_t input, int32_t element, const char* name) const {
    int64_t found = values_[place_of(input, element)];
    if (found != FERRULE_UNKNOWN) return found;
    for (const FerruleNode& node : span(rules_.nodes, rules_.node_count))
      if (node.operation == FERRULE_INPUT_VALUE && node.a == input && node.b == element)
        refuse("TensorRT hides `", name, "[", element,
               "]` from a running plugin, and it does not follow from ",
               "the outputs' shapes. Make `", name, "` a constant, or a field");
    return 0;
  }

 private:
  const FerruleShapeRules& rules_;
  const Tensors& inputs_;
  std::vector<int64_t> values_;

  bool has_one_unknown(int64_t index, int64_t** unknown) {
    auto [operation, a, b] = rules_.nodes[index];
    if (operation < FERRULE_CONSTANT)
      return has_one_unknown(a, unknown) && has_one_unknown(b, unknown);
    if (operation != FERRULE_INPUT_VALUE) return operation < FERRULE_SIZE;
    int64_t* value = &values_[place_of(a, b)];
    if (*value == FERRULE_UNKNOWN && !*unknown) *unknown = value;
    return *value != FERRULE_UNKNOWN || value == *unknown;
  }

  int64_t evaluate(int64_t index) const {
    auto [operation, a, b] = rules_.nodes[index];
    if (operation == FERRULE_CONSTANT) return a;
    if (operation == FERRULE_INPUT_EXTENT) return inputs_[a].shape[b];
    if (operation == FERRULE_INPUT_VALUE) return values_[place_of(a, b)];
    return fold(operation, evaluate(a), evaluate(b));
  }
};

}  // namespace fr::tensorrt
