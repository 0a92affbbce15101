// A plugin class as data. `plugins/compiling/encoding.py` writes what this reads.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/native/launch.h"

namespace fr {

// Thrown inside the library, once the error text is set. The ABI's entries catch it.
struct Failure {
  int status;
};
inline void check(int status) {
  if (status) throw Failure{status};
}

class Words {
 public:
  explicit Words(const int64_t* start) : next_(start) {}
  int64_t number() { return *next_++; }
  std::string text() {
    int64_t bytes = number();
    std::string result((const char*)next_, bytes);
    next_ += (bytes + 7) / 8;
    return result;
  }
  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items;
    for (int64_t count = number(); count > 0; --count) items.push_back(read());
    return items;
  }
  std::vector<int> numbers() {
    return list([&] { return int(number()); });
  }

 private:
  const int64_t* next_;
};

// These continue FerruleOperation. A slot is an input, an output or a field, counted in that order.
// A variadic input has a slot for every part that a call could have.
enum Operation {
  op_select = FERRULE_SIZE + 1,  // Node b if node a, else node c.
  op_unknown,                    // Anything from the number a to the number b.
  op_bound,                      // The most that node a can be, whatever the size tensors hold.
  // The rest are gone once the fields and the inputs' types and ranks are known.
  op_extent,         // Of slot a, along the axis in node b. If c, a missing axis has extent 1.
  op_product,        // Of slot a's extents, from the axis in node b up to that in node c.
  op_rank,           // Of slot a.
  op_type,           // Of slot a, an input or an output.
  op_field,          // The element of slot a whose index is in node b.
  op_choice,         // The position of slot a's value among its choices.
  op_compare_float,  // -1, 0 or 1 as slot a is below, at or above the float64 with bits b; else 2.
  op_equals_text,    // Whether slot a holds text b.
  op_multiprocessors,
  op_require,          // Fails with message b unless node a holds.
  op_part_count,       // Of the variadic input.
  op_like_first_part,  // Whether slot a has that part's extents, over the axes of op_product.
};

struct Node {
  int64_t operation, a, b, c;
};

struct MessagePart {
  enum Kind { literal, node, slot } kind;
  int index;
  std::string text;
};
using Message = std::vector<MessagePart>;

struct Formula {
  std::vector<Node> nodes;
  std::vector<Message> messages;
};

struct OutputFormula {
  int type, upper, optimum;
  struct Axes {
    int slot, start, stop;  // A slice of a slot's shape; or with slot -1, the extent in `start`.
  };
  std::vector<Axes> shape;
};

// The last node of the formula picks a branch. A tree with no branches gives the outputs.
struct Decision {
  Formula formula;
  std::vector<int64_t> cases;
  std::vector<Decision> branches;  // One for each case, and then one for all other values.
  std::vector<OutputFormula> outputs;
};

struct Tactic {
  int id;
  int device_kind;  // 0 for any.
  int lowest_capability, highest_capability;
  Decision applies;
};

// Compiled host code: `enqueue`, or a prepare step.
struct Routine {
  std::string key;  // Equal for steps that compute the same thing.
  LoadedProgram loaded{};
  std::vector<int> fields;  // Those that it reads, or that its steps do.
  std::vector<int> arrays;  // The fields that its own kernels read.
  std::vector<int> result_types;
  std::vector<Routine> steps;  // Their results fill the slots after the fields.
};

// What the compiler made of one variant for one target.
struct CompiledVariant {
  const int64_t* words;
  const Program* const* programs;
};

// A variant's key is its tactic, each declared input's and each output's type, and the choice of
// each compile-time field.
using VariantKey = std::vector<int64_t>;

// The tactics that come from tuned kernels have ids from this one up. They are not among a
// definition's `tactics`, since it takes parsing `enqueue` to find them.
constexpr int first_configured_tactic = 1'000'000'000;
// From this one up, an id is tactic 0 with only some of its `ferrule.on_demand` launches.
constexpr int first_partial_tactic = 2'000'000'000;

struct ConfiguredTactics {
  std::vector<int> ids;
  // Empty, or it gives one of them, a partial tactic or 0, which launches what 0 would for the inputs.
  Formula narrowest;
};
Formula read_formula(Words&);

// Where a definition's code comes from: Python, or an export's tables. Both throw Failure.
struct Variants {
  virtual ~Variants() = default;
  // What it finds must last as long as the definition.
  virtual CompiledVariant find(const VariantKey&, FerruleDevice) const = 0;
  // For a key of tactic 0. The list may hold declared tactics as well.
  virtual ConfiguredTactics configured_tactics(const VariantKey&, FerruleDevice) const = 0;
};

struct Variant {
  VariantKey key;
  FerruleDevice device;
  Formula workspace;
  Routine enqueue;
  ~Variant();
};

class Definition : public FerruleCreator {
 public:
  FR_API Definition(const int64_t* words, std::unique_ptr<const Variants>);
  FR_API ~Definition();
  Definition(const Definition&) = delete;

  int first_output_slot() const { return is_variadic ? FERRULE_MAX_TENSORS : input_count; }
  int first_field_slot() const { return first_output_slot() + output_count; }
  const FerruleInputInfo& input_at(int slot) const { return inputs[min(slot, input_count - 1)]; }
  // Loaded on the device, and kept.
  const Variant& variant(const VariantKey& key, FerruleDevice) const;
  ConfiguredTactics configured_tactics(const VariantKey& key, FerruleDevice) const;

  bool is_variadic;
  std::vector<int32_t> in_place_inputs;  // As in FerruleInPlace. Empty if there are none.
  Decision validation, shapes;
  std::vector<Tactic> tactics;

 private:
  const char* keep(std::string text) { return texts_.emplace_back(std::move(text)).c_str(); }

  std::deque<std::string> texts_;
  std::deque<std::vector<FerruleField>> choices_;
  std::vector<FerruleFieldInfo> fields_;
  std::vector<FerruleInputInfo> inputs_;
  std::vector<FerruleOutputInfo> outputs_;
  FerruleInPlace in_place_{{FERRULE_EXTENSION_IN_PLACE}};
  FerruleExtension variadic_{FERRULE_EXTENSION_VARIADIC};
  std::unique_ptr<const Variants> source_;
  mutable Mutex mutex_;
  mutable std::vector<std::unique_ptr<Variant>> variants_;
};

// The ABI's entries, which serve any Definition.
FR_API FerruleLibrary make_library(const FerruleCreator* const* creators, int count,
                                   const char* build_info);

// See `narrowing.h`.
int narrow_tactic(FerrulePlugin*, FerruleCall*);

}  // namespace fr
