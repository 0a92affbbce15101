// The fields that a hosted plugin is created from.
#pragma once

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

// A V3 creator keeps its defaults to itself, so only the fields that were given are kept. Each is
// converted to its declared type, because many creators read data without looking at its type.
class GivenFields {
 public:
  GivenFields(const FerruleCreator& creator, bool shows_defaults, const GivenFields* base,
              const FerruleField* given, int32_t count) {
    std::vector<FerruleField> wanted(given, given + count);
    for (const FerruleField& old : base ? base->all() : std::vector<FerruleField>())
      if (!is_among(old.name, wanted)) wanted.push_back(old);
    std::vector<FerruleFieldInfo> infos;
    for (const FerruleFieldInfo& info : span(creator.fields, creator.field_count))
      if (shows_defaults || is_among(info.name, wanted)) infos.push_back(info);
    FerruleCreator narrowed = creator;
    narrowed.fields = infos.data();
    narrowed.field_count = infos.size();
    fields_.emplace(narrowed, wanted.data(), wanted.size(), nullptr);
  }

  const std::vector<FerruleField>& all() const { return fields_->serialized; }

  int32_t constant_count() const { return fields_->constant_inputs.size(); }

  std::vector<nv::PluginField> for_tensorrt() const {
    std::vector<nv::PluginField> converted;
    for (FerruleField field : all()) {
      field.length += field.type == FERRULE_TEXT;  // Its final zero.
      converted.push_back(to_tensorrt(field));
    }
    return converted;
  }

 private:
  std::optional<Fields> fields_;

  static bool is_among(std::string_view name, const std::vector<FerruleField>& fields) {
    return std::any_of(fields.begin(), fields.end(),
                       [&](auto& field) { return field.name && name == field.name; });
  }
};

}  // namespace fr::tensorrt
