// Owns a plugin object from a library, and checks what it hands back.
#pragma once

#include <cstring>
#include <memory>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

inline bool is_kind(const nv::IVersionedInterface& object, const char* kind) {
  const char* actual = object.getInterfaceInfo().kind;
  return actual && std::strcmp(actual, kind) == 0;
}

inline void expect_success(int32_t status, const char* method,
                           int32_t kind = FERRULE_BAD_ARGUMENT) {
  if (status) raise(kind, "its `", method, "` failed with status ", status);
}

class Object {
 public:
  Object(nv::IPluginV3* plugin, const char* method, int32_t kind = FERRULE_BAD_ARGUMENT)
      : plugin_(plugin) {
    if (!plugin) raise(kind, "its `", method, "` returned no plugin");
  }

  static Object create(nv::IPluginCreatorV3One& creator, const nv::PluginFieldCollection& fields,
                       nv::TensorRTPhase phase) {
    Object object(creator.createPlugin(creator.getPluginName(), &fields, phase), "createPlugin",
                  FERRULE_BAD_FIELD);
    auto& core = object.capability<nv::IPluginV3OneCore>(nv::PluginCapabilityType::kCORE,
                                                         "PLUGIN_V3ONE_CORE");
    auto same = [](const char* own, const char* creators, const char* what) {
      if (std::strcmp(own ? own : "", creators ? creators : ""))
        refuse("its ", what, " is \"", own ? own : "", "\" but its creator's is \"",
               creators ? creators : "", "\", so TensorRT could not load it from an engine");
    };
    same(core.getPluginName(), creator.getPluginName(), "name");
    same(core.getPluginVersion(), creator.getPluginVersion(), "version");
    same(core.getPluginNamespace(), creator.getPluginNamespace(), "namespace");
    return object;
  }

  Object clone() const { return {plugin_->clone(), "clone"}; }

  Object attached_to(nv::IPluginResourceContext& context) const {
    return {runtime().attachToContext(&context), "attachToContext"};
  }

  nv::IPluginV3OneBuild& build() const {
    return capability<nv::IPluginV3OneBuild>(nv::PluginCapabilityType::kBUILD,
                                             "PLUGIN_V3ONE_BUILD");
  }

  nv::IPluginV3OneRuntime& runtime() const {
    return capability<nv::IPluginV3OneRuntime>(nv::PluginCapabilityType::kRUNTIME,
                                               "PLUGIN_V3ONE_RUNTIME");
  }

 private:
  std::unique_ptr<nv::IPluginV3> plugin_;

  template <class Capability>
  Capability& capability(nv::PluginCapabilityType type, const char* kind) const {
    nv::IPluginCapability* found = plugin_->getCapabilityInterface(type);
    if (!found || !is_kind(*found, kind)) refuse("it does not offer the capability ", kind);
    return static_cast<Capability&>(*found);
  }
};

// A copy of what a plugin serializes. In TensorRT these bytes pass through an engine file, so
// nothing made from them may lean on the object that wrote them.
class StoredFields {
 public:
  explicit StoredFields(const nv::PluginFieldCollection* given) {
    if (!given || given->nbFields < 0 || (given->nbFields && !given->fields))
      refuse("its `getFieldsToSerialize` returned no fields");
    texts_.reserve(2 * given->nbFields);
    for (const nv::PluginField& field : span(given->fields, given->nbFields)) {
      if (!field.name || field.length < 0 || (field.length && !field.data))
        refuse("its `getFieldsToSerialize` returned a field without a name or data");
      const std::string& name = texts_.emplace_back(field.name);
      std::string& data = texts_.emplace_back();
      data.reserve(32);  // A short string lies inside the object, where it may be unaligned.
      if (field.length) data.append(static_cast<const char*>(field.data), bytes_of(field));
      fields_.push_back({name.c_str(), data.data(), field.type, field.length});
    }
  }

  StoredFields(const StoredFields&) = delete;

  nv::PluginFieldCollection collection() const {
    return {static_cast<int32_t>(fields_.size()), fields_.data()};
  }

  // Of all but the size of the workspace.
  std::vector<size_t> digest() const {
    std::vector<size_t> hashes;
    for (size_t i = 0; i < texts_.size(); ++i)
      if (texts_[i - i % 2] != kWorkspace) hashes.push_back(std::hash<std::string>()(texts_[i]));
    return hashes;
  }

  // The most workspace that one of our own plugins, made from these fields, lets itself use.
  int64_t workspace() const {
    for (const nv::PluginField& field : fields_)
      if (!std::strcmp(field.name, kWorkspace) && bytes_of(field) == sizeof(int64_t))
        return *static_cast<const int64_t*>(field.data);
    return INT64_MAX;
  }

 private:
  std::vector<std::string> texts_;  // Each field's name, and then its data.
  std::vector<nv::PluginField> fields_;

  static size_t bytes_of(const nv::PluginField& field) {
    size_t count = field.length;
    if (field.type == nv::PluginFieldType::kDIMS) return count * sizeof(nv::Dims);
    if (const Type* type = find_type(&Type::field, field.type)) return count * type->bytes();
    return (count + 1) / 2;  // The remaining types have four bits.
  }
};

}  // namespace fr::tensorrt
