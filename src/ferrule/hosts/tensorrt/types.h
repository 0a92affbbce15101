// What the adapter and the host share: the two ABIs' names for types, and reserved fields.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hosts/tensorrt/interfaces.h"
#include "plugins/native/rules.h"

namespace fr::tensorrt {

namespace nv = nvinfer1;

// One type for each declared input, between commas: a type's name, "any" or "absent".
constexpr const char* kInputTypes = "tensorrt_input_types";
// Only Ferrule's own host sends this one, to say that addresses are in host memory.
constexpr const char* kOnCpu = "ferrule_on_cpu";
// In an engine: the bytes of workspace that the plugin asked the builder for.
constexpr const char* kWorkspace = "ferrule_workspace";

constexpr uint64_t kKnownExtensions = FERRULE_KNOWS_IN_PLACE | FERRULE_KNOWS_VARIADIC;

using Tensors = std::vector<FerruleTensor>;

template <class T>
struct Span {
  T* first;
  int64_t count;
  T* begin() const { return first; }
  T* end() const { return first + count; }
};

template <class T>
Span<T> span(T* first, int64_t count) {
  return {first, count};
}

template <class Container>
int64_t length(const Container& container) {
  return static_cast<int64_t>(container.size());
}

inline void append(std::string& text, std::string_view part) { text += part; }
inline void append(std::string& text, int64_t part) { text += std::to_string(part); }

template <class... Parts>
std::string join(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn]] void raise(int32_t status, const Parts&... parts) {
  throw Failure{fail(status, "%s", join(parts...).c_str())};
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  raise(FERRULE_BAD_ARGUMENT, parts...);
}

inline std::vector<std::string> split(std::string_view text) {
  std::vector<std::string> items;
  while (!text.empty()) {
    size_t end = std::min(text.find(','), text.size());
    std::string_view item = text.substr(0, end);
    item.remove_prefix(std::min(item.find_first_not_of(' '), item.size()));
    items.emplace_back(item.substr(0, item.find_last_not_of(' ') + 1));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return items;
}

struct Type {
  int32_t id;
  std::optional<nv::DataType> tensor;  // Empty where TensorRT does not allow it on a plugin.
  nv::PluginFieldType field;           // kUNKNOWN where it travels as plain bytes.

  const char* name() const { return type_name(id); }
  int32_t bytes() const { return type_bytes(id); }
};

constexpr Type kTypes[] = {
    {FERRULE_FLOAT32, nv::DataType::kFLOAT, nv::PluginFieldType::kFLOAT32},
    {FERRULE_FLOAT16, nv::DataType::kHALF, nv::PluginFieldType::kFLOAT16},
    {FERRULE_BFLOAT16, nv::DataType::kBF16, nv::PluginFieldType::kBF16},
    {FERRULE_INT32, nv::DataType::kINT32, nv::PluginFieldType::kINT32},
    {FERRULE_INT64, nv::DataType::kINT64, nv::PluginFieldType::kINT64},
    {FERRULE_INT8, nv::DataType::kINT8, nv::PluginFieldType::kINT8},
    {FERRULE_FLOAT8_E4M3FN, nv::DataType::kFP8, nv::PluginFieldType::kFP8},
    {FERRULE_FLOAT64, {}, nv::PluginFieldType::kFLOAT64},
    {FERRULE_INT16, {}, nv::PluginFieldType::kINT16},
    {FERRULE_TEXT, {}, nv::PluginFieldType::kCHAR},
    {FERRULE_UINT8, {}, nv::PluginFieldType::kUNKNOWN},
// Any other type travels as plain bytes too. A search finds the rows above first.
#define FR_TYPE(code, ...) {code, {}, nv::PluginFieldType::kUNKNOWN},
#include "ir/types.def"
#undef FR_TYPE
};

template <class Key, class Member>
const Type* find_type(Member Type::* member, const Key& key) {
  for (const Type& type : kTypes)
    if (key == type.*member) return &type;
  return nullptr;
}

inline const Type* find_type(std::string_view name) {
  for (const Type& type : kTypes)
    if (name == type.name()) return &type;
  return nullptr;
}

inline const Type& type_of(int32_t id) {
  if (const Type* type = find_type(&Type::id, id)) return *type;
  refuse("there is no type with the number ", id);
}

// FERRULE_ABSENT for a type that a plugin cannot have.
inline int32_t from_tensorrt(nv::DataType type) {
  const Type* found = find_type(&Type::tensor, type);
  return found ? found->id : FERRULE_ABSENT;
}

inline nv::DataType to_tensorrt(int32_t id) {
  const Type& type = type_of(id);
  if (!type.tensor)
    refuse("TensorRT does not allow ", type.name(), " tensors on a plugin; cast around it");
  return *type.tensor;
}

inline int32_t checked_rank(int32_t rank) {
  if (rank < 0 || rank > nv::kMaxDims) refuse("expected a rank from 0 to 8, but got ", rank);
  return rank;
}

inline int64_t fold(int64_t operation, int64_t a, int64_t b) {
  return fr::Rules::apply(operation, {a, a}, {b, b}).high;
}

inline bool same_dims(const nv::Dims& a, const nv::Dims& b) {
  return a.nbDims == b.nbDims && std::equal(a.d, a.d + checked_rank(a.nbDims), b.d);
}

inline void copy(FerruleDevice device, void* to, const void* from, int64_t bytes, void* stream) {
  if (device.kind == FERRULE_CPU)
    memmove(to, from, bytes);
  else
    check(checked(driver.copy(to, from, bytes, stream), "copying a tensor"));
}

// The field as TensorRT describes it. Text must have a final zero byte, which is counted.
inline nv::PluginField to_tensorrt(const FerruleField& field) {
  const Type& type = type_of(field.type);
  int64_t count = field.length * (type.field == nv::PluginFieldType::kUNKNOWN ? type.bytes() : 1);
  if (count > INT32_MAX)
    refuse("the field `", field.name, "` has ", count, " elements, and TensorRT allows ", INT32_MAX,
           "; pass it as a constant input");
  return {field.name, field.data, type.field, static_cast<int32_t>(count)};
}

inline std::string text_of(const FerruleField& field) {
  std::string text;
  if (field.length) text.assign(static_cast<const char*>(field.data), field.length);
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

inline const FerruleFieldInfo* find_field(const FerruleCreator& creator, std::string_view name) {
  for (int32_t i = 0; i < creator.field_count; ++i)
    if (name == creator.fields[i].name) return &creator.fields[i];
  return nullptr;
}

}  // namespace fr::tensorrt
