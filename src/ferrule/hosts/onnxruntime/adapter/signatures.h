// The combinations of types under which an operator is registered.
//
// ONNX Runtime types a node's outputs by the first signature that its inputs match, unless shape
// inference says otherwise. It then needs a signature that matches the outputs as well.
#pragma once

#include <array>

#include "attributes.h"

namespace fr::ort {

// FERRULE_ABSENT matches any type.
struct Signature {
  std::array<int, FERRULE_MAX_TENSORS> inputs{}, outputs{};

  bool overlaps(const Signature& other) const {
    auto fits = [](int a, int b) { return !a || !b || a == b; };
    return std::equal(inputs.begin(), inputs.end(), other.inputs.begin(), fits) &&
           std::equal(outputs.begin(), outputs.end(), other.outputs.begin(), fits);
  }
};

inline const ExportedCreator& exported_form(const FerruleCreator* creator) {
  const FerruleCreator* const* all = ferrule_library()->creators;
  return manifest.creators[std::find(all, all + manifest.creator_count, creator) - all];
}

inline bool has_default_choices(const FerruleCreator& creator, const int64_t* choices) {
  for (const FerruleFieldInfo* field = creator.fields; field < creator.fields + creator.field_count;
       ++field) {
    if (!field->choice_count) continue;
    const FerruleField &chosen = field->choices[*choices++], &usual = field->default_value;
    if (!field->required &&
        (chosen.length != usual.length ||
         memcmp(chosen.data, usual.data, type_bytes(usual.type, usual.length))))
      return false;
  }
  return true;
}

inline std::vector<Signature> signatures_of(const Creators& creators) {
  std::vector<Signature> found;
  auto add = [&](const Signature& added) {
    auto overlaps = [&](const Signature& known) { return known.overlaps(added); };
    if (std::none_of(found.begin(), found.end(), overlaps)) found.push_back(added);
  };
  // A constant input may stand in the place of an optional one, so only some places have a type.
  auto has_type = [&](int index) {
    return std::all_of(creators.begin(), creators.end(), [&](const FerruleCreator* creator) {
      return index < creator->input_count && !creator->inputs[index].optional &&
             !creator->inputs[index].shape_length;
    });
  };
  for (bool wants_defaults : {true, false})
    for (const FerruleCreator* creator : creators) {
      const ExportedCreator& exported = exported_form(creator);
      for (int variant = 0; variant < exported.variant_count; ++variant) {
        const int64_t* inputs = exported.variants[variant].key + 1;
        const int64_t* outputs = inputs + creator->input_count;
        if (has_default_choices(*creator, outputs + creator->output_count) != wants_defaults)
          continue;
        Signature signature;
        for (int index = 0; index < creator->input_count; ++index)
          signature.inputs[index] = has_type(index) ? int(inputs[index]) : FERRULE_ABSENT;
        std::copy_n(outputs, creator->output_count, signature.outputs.begin());
        add(signature);
      }
    }
  // These let a wrong type reach the plugin, whose message says which ones it takes.
  for (int type = 1; type < type_count && has_type(0); ++type) {
    auto is_taken = [&](const Signature& known) { return known.inputs[0] == type; };
    if (std::none_of(found.begin(), found.end(), is_taken))
      found.push_back({{type}, found[0].outputs});
  }
  return found;
}

}  // namespace fr::ort
