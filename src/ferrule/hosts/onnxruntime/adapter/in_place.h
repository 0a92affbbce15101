// Tells ONNX Runtime which outputs may take an input's memory.
//
// Its planner follows `GetMayInplace` only where the node is the last reader of a tensor that the
// run owns. Elsewhere the buffers are separate, and the library copies. `GetAliasMap` is not used:
// it is for nodes that write nothing, and shares initializers and the caller's inputs as well.
#pragma once

#include <array>
#include <utility>

#include "attributes.h"

namespace fr::ort {

struct InPlacePairs {
  size_t count;
  std::array<int, FERRULE_MAX_TENSORS> inputs, outputs;

  // Versions of a plugin share one operator, so only what they all agree on is kept.
  static InPlacePairs of(const Creators& creators) {
    InPlacePairs pairs{};
    for (int output = 0; output < creators[0]->output_count; ++output) {
      const int input = ferrule_in_place_input(creators[0], output);
      auto agrees = [&](const FerruleCreator* creator) {
        return output < creator->output_count && ferrule_in_place_input(creator, output) == input;
      };
      if (input >= 0 && std::all_of(creators.begin(), creators.end(), agrees))
        pairs.inputs[pairs.count] = input, pairs.outputs[pairs.count++] = output;
    }
    return pairs;
  }
};

// The callback is not told which operator it is asked about, so each set of pairs needs its own.
inline std::array<InPlacePairs, 64> hinted_pairs;

template <size_t index>
size_t give_hint(int** inputs, int** outputs) {
  InPlacePairs& pairs = hinted_pairs[index];
  *inputs = pairs.inputs.data(), *outputs = pairs.outputs.data();
  return pairs.count;
}

template <size_t... indices>
constexpr auto hint_callbacks(std::index_sequence<indices...>) {
  return std::array{give_hint<indices>...};
}

// The caller holds the lock on registrations. An operator that finds no place goes without a hint.
inline void hint_in_place(CustomOp& op, const Creators& creators) {
  constexpr auto callbacks = hint_callbacks(std::make_index_sequence<hinted_pairs.size()>());
  const InPlacePairs wanted = InPlacePairs::of(creators);
  for (size_t index = 0; wanted.count && index < hinted_pairs.size(); ++index) {
    InPlacePairs& known = hinted_pairs[index];
    if (!known.count) known = wanted;
    if (known.count != wanted.count || known.inputs != wanted.inputs ||
        known.outputs != wanted.outputs)
      continue;
    op.may_be_in_place = callbacks[index];
    op.release_may_be_in_place = [](int*, int*) {};
    return;
  }
}

}  // namespace fr::ort
