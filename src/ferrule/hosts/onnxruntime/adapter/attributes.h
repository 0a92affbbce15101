// A node's attributes as a plugin's fields. ONNX Runtime cannot list them or tell their types, so
// each declared field is asked for in every form.
#pragma once

#include <string.h>

#include <list>

#include "api.h"

namespace fr::ort {

using Creators = std::vector<const FerruleCreator*>;

class Attributes {
 public:
  virtual ~Attributes() = default;

  // The one that the node means, among those that share its operator's name.
  const FerruleCreator& choose(const Creators& creators) {
    const std::string version = text("plugin_version", "1"), space = text("plugin_namespace", "");
    std::string held;
    for (const FerruleCreator* creator : creators) {
      if (version == creator->version && (space.empty() || space == creator->name_space))
        return *creator;
      held += std::string(held.empty() ? "" : ", ") + "version '" + creator->version + "' in '" +
              creator->name_space + "'";
    }
    throw Failure{fail(FERRULE_UNSUPPORTED,
                       "the node asks for version '%.100s' of %s, in the namespace '%.100s', but "
                       "the library holds %s",
                       version.c_str(), creators[0]->name, space.c_str(), held.c_str())};
  }

  std::string text(const char* name, const char* otherwise) {
    FerruleField field{name};
    if (!read(field, FERRULE_TEXT)) return otherwise;
    if (field.type != FERRULE_TEXT)
      check(fail(FERRULE_BAD_FIELD, "the attribute `%s` must be a string", name));
    return {(const char*)field.data, size_t(field.length)};
  }

  // The one that `ferrule tune` has pinned, or the default.
  int tactic() {
    FerruleField field{"ferrule_tactic"};
    if (!read(field, FERRULE_INT64)) return 0;
    int64_t id = -1;
    if (field.type == FERRULE_INT64 && field.length == 1) memcpy(&id, field.data, sizeof id);
    if (id < 0 || id > INT32_MAX)
      check(fail(FERRULE_BAD_FIELD, "the attribute `%s` must be an integer from 0 to 2**31 - 1",
                 field.name));
    return int(id);
  }

  // The plugin borrows arrays from this object. Those in `constant_inputs` are not read.
  Owned<FerrulePlugin> create(const FerruleCreator& creator, const std::string& constant_inputs) {
    std::vector<FerruleField> fields;
    for (int index = 0; index < creator.field_count; ++index) {
      const FerruleFieldInfo& info = creator.fields[index];
      FerruleField field{info.name};
      if (!is_listed(info.name, constant_inputs) && read(field, info.type)) fields.push_back(field);
    }
    fields.push_back({FERRULE_CONSTANT_INPUTS, constant_inputs.data(),
                      int64_t(constant_inputs.size()), FERRULE_TEXT});
    FerrulePlugin* plugin;
    check(ferrule_create(ferrule_library(), &creator,
                         FERRULE_KNOWS_IN_PLACE | FERRULE_KNOWS_VARIADIC, fields.data(),
                         int(fields.size()), &plugin));
    return Owned<FerrulePlugin>(plugin);
  }

 protected:
  // Fills in a field that has its name. False if the node has no such attribute.
  virtual bool read(FerruleField& field, int declared_type) = 0;

  bool keep(FerruleField& field, const void* data, size_t length, int type) {
    field.data = kept_.emplace_back((const char*)data, type_bytes(type, length)).data();
    field.length = length, field.type = type;
    return true;
  }

 private:
  static bool is_listed(const char* name, const std::string& names) {
    return ("," + names + ",").find("," + std::string(name) + ",") != names.npos;
  }

  std::list<std::string> kept_;
};

inline int count_names(const std::string& names) {
  return names.empty() ? 0 : int(std::count(names.begin(), names.end(), ',')) + 1;
}

// As they are when a kernel is made.
class KernelAttributes final : public Attributes {
 public:
  explicit KernelAttributes(const KernelInfo* info) : info_(info) {}

 private:
  bool read(FerruleField& field, int) override {
    const char* name = field.name;
    Value* tensor = nullptr;
    Owned<Status> status(KernelInfoGetAttribute_tensor(
        info_, name, get<Allocator*>(GetAllocatorWithDefaultOptions), &tensor));
    if (!status) return borrow(field, tensors_.emplace_back(tensor).get());
    const char* why = GetErrorMessage(status.get());
    if (strstr(why, "No attribute with name")) return false;

    if (int64_t number; succeeds(KernelInfoGetAttribute_int64(info_, name, &number)))
      return keep(field, &number, 1, FERRULE_INT64);
    if (float number; succeeds(KernelInfoGetAttribute_float(info_, name, &number)))
      return keep(field, &number, 1, FERRULE_FLOAT32);
    if (std::string text; read_all(text, KernelInfoGetAttribute_string, info_, name))
      return keep(field, text.data(), text.size() - 1, FERRULE_TEXT);
    // Older releases present an attribute of any other type as an empty list.
    std::vector<int64_t> integers;
    std::vector<float> reals;
    bool is_list = read_all(integers, KernelInfoGetAttributeArray_int64, info_, name);
    is_list |= read_all(reals, KernelInfoGetAttributeArray_float, info_, name);
    if (!reals.empty()) return keep(field, reals.data(), reals.size(), FERRULE_FLOAT32);
    if (!integers.empty() || (is_list && strstr(why, "match")))
      return keep(field, integers.data(), integers.size(), FERRULE_INT64);
    throw Failure{fail(FERRULE_BAD_FIELD,
                       "the attribute `%s` must be numbers, a string, or a tensor inside the "
                       "model's file. ONNX Runtime reports: %s",
                       name, why)};
  }

  static bool borrow(FerruleField& field, const Value* tensor) {
    Owned<ShapeInfo> shape(get<ShapeInfo*>(GetTensorTypeAndShape, tensor));
    field = {field.name, get<void*>(GetTensorMutableData, tensor),
             int64_t(get<size_t>(GetTensorShapeElementCount, shape.get())), type_of(shape.get()),
             true};
    return true;
  }

  const KernelInfo* info_;
  std::vector<Owned<Value>> tensors_;
};

// As they are while shapes are inferred, when no tensor can be read.
class GraphAttributes final : public Attributes {
 public:
  explicit GraphAttributes(const InferContext* context) : context_(context) {}

 private:
  bool read(FerruleField& field, int declared_type) override {
    const Attribute* attribute;
    if (!succeeds(ShapeInferContext_GetAttribute(context_, field.name, &attribute))) return false;
    constexpr std::pair<AttributeType, int> forms[] = {{one_int, FERRULE_INT64},
                                                       {one_float, FERRULE_FLOAT32},
                                                       {ints, FERRULE_INT64},
                                                       {floats, FERRULE_FLOAT32},
                                                       {one_string, FERRULE_TEXT}};
    for (auto [form, type] : forms) {
      size_t bytes = 0;
      succeeds(ReadOpAttr(attribute, form, nullptr, 0, &bytes));
      std::string data(max(bytes + 1, sizeof(int64_t)), '\0');
      if (!succeeds(ReadOpAttr(attribute, form, data.data(), data.size(), &bytes))) continue;
      // Only some releases count a string's final zero.
      size_t length = type == FERRULE_TEXT ? strlen(data.c_str()) : bytes / type_bytes(type);
      if (length) return keep(field, data.data(), length, type);
    }
    // An empty list cannot be told from a tensor.
    if (declared_type != FERRULE_TEXT) check(fail(FERRULE_BAD_FIELD, "unreadable"));
    return keep(field, "", 0, FERRULE_TEXT);
  }

  const InferContext* context_;
};

}  // namespace fr::ort
