// A plugin's formulas, worked out for its fields and for inputs of given types and ranks.
#pragma once

#include "fields.h"

namespace fr {

struct Range {
  int64_t low, high;
};

// Inputs whose extents lie between those of `low` and `high`.
struct InputRange {
  const FerruleTensor *low, *high;
  int count;
};

class Rules {
 public:
  // Checks the inputs' types and ranks. Their extents are used only in messages.
  Rules(const Definition&, const Fields&, const FerruleTensor* inputs, int count);
  // Runs the plugin's `validate` on its fields alone.
  static void validate(const Definition&, const Fields&);

  // One of the nine operations that TensorRT has.
  static Range apply(int64_t operation, Range a, Range b);

  bool matches(const FerruleTensor* inputs, int count) const;
  // The position among the inputs of a declared input or an array field; -1 when it is not there.
  int position_of(int slot) const;
  int part_count() const { return declared_count() - (definition_.input_count - 1); }
  const std::vector<const Tactic*>& tactics() const { return tactics_; }
  std::vector<int64_t> variant_key(int tactic) const;
  FerruleShapeRules shape_rules() const {
    return {int(plain_nodes_.size()), plain_nodes_.data(), outputs_.data()};
  }

  void infer(InputRange, const int64_t* sizes, FerruleInferred* outputs,
             FerruleTensor* least) const;

  // A copy whose last node is the bytes of workspace that a variant takes.
  Rules with_workspace(const Formula&, int multiprocessors) const;
  int64_t most_workspace(InputRange) const;
  // Of that last node, whatever it stands for; or `otherwise`, if the inputs leave it open.
  int64_t exact_value(InputRange, int64_t otherwise) const;

 private:
  Rules(const Definition& definition, const Fields& fields)
      : definition_(definition), fields_(fields) {}

  struct Requirement {
    int node;
    Message message;
  };

  // rules.cpp
  int declared_count() const { return int(inputs_.size() - fields_.constant_inputs.size()); }
  void check_count(const FerruleTensor* inputs, int count) const;
  void check_inputs(const FerruleTensor* inputs, int count) const;
  const Decision& decide(const Decision& root, std::vector<int>& nodes);
  std::vector<int> expand(const Formula&);
  int expand_node(const Node&, const Formula&, const std::vector<int>& done);
  void add_output(const OutputFormula&, const std::vector<int>& nodes, const char* name);
  std::vector<int> shape_of(int slot);
  std::vector<int> slice_of(int slot, int64_t start, int64_t stop);
  const FieldValue& field_at(int slot) const {
    return fields_.values[slot - definition_.first_field_slot()];
  }
  std::string name_of(int slot) const;
  int add(Node);
  int constant(int64_t value) { return add({FERRULE_CONSTANT, value}); }
  bool is_constant(int node) const { return nodes_[node].operation == FERRULE_CONSTANT; }

  // evaluate.cpp
  void evaluate(InputRange, const int64_t* sizes, Range* values) const;
  void check_extents(InputRange) const;
  [[noreturn]] void refuse(const Message&, InputRange, const Range* values) const;

  const Definition& definition_;
  const Fields& fields_;
  std::vector<FerruleTensor> inputs_;
  std::vector<Node> nodes_;
  std::vector<bool> depends_on_size_;
  std::vector<FerruleNode> plain_nodes_;
  std::vector<FerruleOutputRule> outputs_;
  std::vector<Requirement> requirements_;
  std::vector<const Tactic*> tactics_;
  int multiprocessors_ = 1, workspace_node_ = -1;
};

}  // namespace fr
