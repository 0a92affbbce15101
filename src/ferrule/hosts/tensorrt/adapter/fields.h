// Turns the fields that TensorRT delivers into those of Ferrule's ABI.
//
// TensorRT's ONNX parser ignores the types that a creator declares. It narrows integers to int32
// and doubles to float32, and labels int64, uint8 and bool tensors as float16 without a word.
#pragma once

#include <cstring>
#include <list>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

// Written into an engine, beside the plugin's own fields.
constexpr const char* kInputKinds = "ferrule_input_kinds";
constexpr const char* kShapeValues = "ferrule_shape_values";
// Engines of the first release have this one, which is not needed.
constexpr const char* kFingerprint = "ferrule_fingerprint";

class DeliveredFields {
 public:
  std::vector<FerruleField> fields;
  std::string input_types;
  int64_t workspace = -1;
  std::vector<int64_t> shape_values, input_kinds;
  bool on_cpu = false;

  DeliveredFields(const FerruleCreator& creator, const nv::PluginFieldCollection* collection) {
    if (!collection) return;
    if (collection->nbFields < 0 || (collection->nbFields && !collection->fields))
      refuse("the collection claims ", collection->nbFields, " fields, but has none");
    for (int32_t i = 0; i < collection->nbFields; ++i) add(creator, collection->fields[i]);
  }

 private:
  using FieldType = nv::PluginFieldType;
  std::list<std::string> storage_;

  void add(const FerruleCreator& creator, const nv::PluginField& given) {
    if (!given.name) refuse("a field has no name");
    std::string_view name = given.name;
    if (given.length < 0 || (given.length && !given.data))
      refuse("the field `", name, "` claims ", given.length, " elements, but has none");
    if (name == kInputTypes) {
      input_types = text(given, true);
    } else if (name == kFingerprint) {
      return;
    } else if (name == kWorkspace && given.type == FieldType::kINT64 && given.length == 1) {
      std::memcpy(&workspace, given.data, sizeof workspace);
    } else if (name == kShapeValues && given.type == FieldType::kINT64) {
      shape_values = integers(given);
    } else if (name == kInputKinds && given.type == FieldType::kINT64) {
      input_kinds = integers(given);
    } else if (name == kOnCpu) {
      on_cpu = true;
    } else if (name == FERRULE_CONSTANT_INPUTS) {
      fields.push_back(kept(given.name, text(given, true), FERRULE_TEXT));
    } else if (const FerruleFieldInfo* declared = find_field(creator, name)) {
      fields.push_back(converted(given, type_of(declared->type)));
    } else {
      // Without data, the library refuses it by name and lists the fields that there are.
      fields.push_back({given.name, nullptr, 0, FERRULE_INT32, 0});
    }
  }

  FerruleField converted(const nv::PluginField& given, const Type& declared) {
    const char* name = given.name;
    if (declared.id == FERRULE_TEXT) return kept(name, text(given, false), FERRULE_TEXT);
    // The library reads wide numbers from text. It would take bytes as they are, but there is no
    // telling whether a final zero is one of them.
    if (given.type == FieldType::kCHAR && declared.bytes() == 1)
      refuse("the field `", name, "` holds ", declared.name(), ", but got text");
    if (given.type == FieldType::kCHAR) return kept(name, text(given, true), FERRULE_TEXT);
    if (given.type == FieldType::kDIMS) return extents(given);
    if (given.type == FieldType::kUNKNOWN) {
      if (given.length % declared.bytes())
        refuse("the field `", name, "` holds ", declared.name(), ", but got ", given.length,
               " bytes");
      return {name, given.data, given.length / declared.bytes(), declared.id, 0};
    }
    const Type* type = find_type(&Type::field, given.type);
    if (!type)
      refuse("the field `", name, "` holds ", declared.name(), ", but got TensorRT's field type ",
             static_cast<int32_t>(given.type));
    if (type->id == FERRULE_FLOAT16 && declared.id != FERRULE_FLOAT16)
      refuse("the field `", name, "` holds ", declared.name(), ", but got float16, which is also ",
             "what TensorRT's ONNX parser calls an int64, uint8 or bool tensor; make the node ",
             "with ferrule.hosts.tensorrt.make_node");
    return {name, given.data, given.length, type->id, 0};
  }

  static std::vector<int64_t> integers(const nv::PluginField& given) {
    std::vector<int64_t> values(given.length);
    if (given.length) std::memcpy(values.data(), given.data, given.length * sizeof(int64_t));
    return values;
  }

  FerruleField extents(const nv::PluginField& given) {
    if (given.length != 1) refuse("the field `", given.name, "` takes one Dims at most");
    nv::Dims dims;
    std::memcpy(&dims, given.data, sizeof dims);
    std::string bytes(reinterpret_cast<char*>(dims.d), checked_rank(dims.nbDims) * sizeof(int64_t));
    return kept(given.name, std::move(bytes), FERRULE_INT64);
  }

  // The parser writes a list of strings back to back, each with its zero byte.
  static std::string text(const nv::PluginField& given, bool is_list) {
    if (given.type != FieldType::kCHAR && given.type != FieldType::kUNKNOWN)
      refuse("the field `", given.name, "` holds text, but got numbers");
    std::string text = text_of({given.name, given.data, given.length, FERRULE_TEXT, 0});
    if (is_list) std::replace(text.begin(), text.end(), '\0', ',');
    if (text.find('\0') != text.npos)
      refuse("the field `", given.name, "` holds one text, but got several");
    return text;
  }

  FerruleField kept(const char* name, std::string bytes, int32_t type) {
    std::string& stored = storage_.emplace_back(std::move(bytes));
    return {name, stored.data(), static_cast<int64_t>(stored.size()) / type_bytes(type), type, 0};
  }
};

}  // namespace fr::tensorrt
