#include "fields.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

namespace fr {
namespace {

constexpr int64_t max_list_length = 4096;
constexpr FerruleFieldInfo constant_inputs_info{FERRULE_CONSTANT_INPUTS, FERRULE_TEXT};

// A long double holds every value of every type exactly.
long double read_number(int type, const void* data, int64_t index) {
  return with_type(type == FERRULE_BOOL ? FERRULE_UINT8 : type, [&](auto value) -> long double {
    memcpy(&value, (const char*)data + index * sizeof value, sizeof value);
    if constexpr (is_narrow_float<decltype(value)>)
      return widen(value);
    else
      return value;
  });
}

bool write_number(int type, void* data, int64_t index, long double number, bool may_round) {
  return with_type(type, [&](auto zero) {
    using T = decltype(zero);
    T& stored = ((T*)data)[index];
    if constexpr (is_float<T> || is_narrow_float<T>) {
      stored = cast<T>(double(number));
      if (may_round && __builtin_isfinite(cast<double>(stored))) return true;
      return cast<double>(stored) == number || number != number;
    } else if constexpr (is_same<T, bool>) {
      return (stored = number != 0) == number;
    } else {
      return number >= lowest<T> && number <= highest<T> && (stored = T(number)) == number;
    }
  });
}

std::string number_text(long double number) {
  char text[48];
  bool is_whole = __builtin_fabsl(number) < 1e20L && number == __builtin_truncl(number);
  snprintf(text, sizeof text, is_whole ? "%.0Lf" : "%.9Lg", number);
  return text;
}

[[noreturn]] void refuse(const FerruleFieldInfo& info, const std::string& problem) {
  throw Failure{fail(FERRULE_BAD_FIELD, "the field `%s` %s", info.name, problem.c_str())};
}

int64_t checked_length(const FerruleFieldInfo& info, const FerruleField& given) {
  if (!type_bytes(given.type) || given.length < 0 || given.length > max_elements ||
      (given.length && !given.data))
    refuse(info, "is malformed: it has no data, a negative length or an unknown type");
  bool wants_text = info.type == FERRULE_TEXT, is_text = given.type == FERRULE_TEXT;
  // Some hosts can only deliver a run of bytes as a string.
  bool takes_bytes = info.kind == FERRULE_FIELD_ARRAY && type_bytes(info.type) == 1;
  if (wants_text != is_text && !takes_bytes)
    refuse(info,
           std::string("must be ") + type_name(info.type) + ", but is " + type_name(given.type));
  if (wants_text) {
    int64_t length = given.length ? strnlen((const char*)given.data, given.length) : 0;
    if (length < given.length - 1) refuse(info, "must not contain a zero byte");
    return length;
  }
  if (info.kind == FERRULE_FIELD_SCALAR && given.length != 1)
    refuse(info, "must be one number, but has " + std::to_string(given.length));
  if (info.kind == FERRULE_FIELD_LIST && given.length > max_list_length)
    refuse(info, "is a list of at most 4096 numbers, but has " + std::to_string(given.length));
  return given.length;
}

// TensorRT's ONNX parser narrows numbers to 32 bits, so wider ones travel as text, between commas.
bool travels_as_text(int type) {
  return type == FERRULE_INT64 || type == FERRULE_UINT32 || type == FERRULE_UINT64 ||
         type == FERRULE_FLOAT64;
}

// Of eight bytes each, and of the type that `*type` is set to. Empty if the text is not that.
std::vector<uint64_t> parse_numbers(const std::string& text, int* type) {
  if (*type == FERRULE_UINT32) *type = FERRULE_UINT64;
  // The application's locale may use a decimal comma.
  locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  if (!plain) throw std::bad_alloc();
  std::unique_ptr<std::remove_pointer_t<locale_t>, void (*)(locale_t)> owner(plain, freelocale);
  std::vector<uint64_t> numbers;
  for (const char* start = text.c_str();;) {
    char* end;
    if (*type == FERRULE_FLOAT64) {
      numbers.push_back(bit_cast<uint64_t>(strtod_l(start, &end, plain)));
    } else if (!write_number(*type, &numbers.emplace_back(), 0, strtold_l(start, &end, plain),
                             false)) {
      return {};
    }
    if (end == start || (*end && *end != ',')) return {};
    if (!*end) return numbers;
    start = end + 1;
  }
}

FieldValue convert(const FerruleFieldInfo& info, const FerruleField& given) {
  if (given.type == FERRULE_TEXT && travels_as_text(info.type)) {
    int type = info.type;
    int64_t length = checked_length({info.name, FERRULE_TEXT}, given);
    auto numbers = parse_numbers({length ? (const char*)given.data : "", size_t(length)}, &type);
    if (!numbers.empty())
      return convert(info, {given.name, numbers.data(), int64_t(numbers.size()), type});
  }
  FieldValue value{info.type, checked_length(info, given), given.data};
  int from = given.type == FERRULE_TEXT && info.type == FERRULE_BOOL ? FERRULE_UINT8 : given.type;
  bool is_verbatim = (from == info.type || from == FERRULE_TEXT) && from != FERRULE_BOOL;
  if (is_verbatim && given.borrowed && info.kind == FERRULE_FIELD_ARRAY &&
      is_aligned(given.data, 16))
    return value;
  int64_t bytes = type_bytes(info.type, value.length);
  value.owner = std::make_shared<Memory>(nullptr, FerruleDevice{FERRULE_CPU, 0}, bytes + 1);
  char* data = (char*)value.owner->data;
  value.data = data;
  data[bytes] = 0;
  if (is_verbatim && bytes) memcpy(data, given.data, bytes);
  for (int64_t index = 0; !is_verbatim && index < value.length; ++index) {
    long double number = read_number(from, given.data, index);
    if (!write_number(info.type, data, index, number, from == FERRULE_FLOAT64))
      refuse(info, std::string("is ") + type_name(info.type) + ", which cannot hold " +
                       number_text(number));
  }
  return value;
}

int find_choice(const FerruleFieldInfo& info, const FieldValue& value) {
  std::string listed;
  for (int index = 0; index < info.choice_count; ++index) {
    const FerruleField& choice = info.choices[index];
    if (choice.length == value.length &&
        !memcmp(choice.data, value.data, type_bytes(value.type, value.length)))
      return index;
    listed += (index ? ", " : "") + FieldValue{choice.type, choice.length, choice.data}.shown();
  }
  if (info.choice_count) refuse(info, "is one of " + listed + ", not " + value.shown());
  return -1;
}

int find_field(const FerruleCreator& definition, const char* name) {
  std::string listed;
  for (int index = 0; index < definition.field_count; ++index) {
    if (name && !strcmp(name, definition.fields[index].name)) return index;
    listed += std::string(index ? ", " : "") + definition.fields[index].name;
  }
  throw Failure{fail(FERRULE_BAD_FIELD, "there is no field `%.200s`. The fields are: %s",
                     name ? name : "", listed.empty() ? "none" : listed.c_str())};
}

}  // namespace

long double FieldValue::number(int64_t index) const { return read_number(type, data, index); }

std::string FieldValue::shown() const {
  if (type == FERRULE_TEXT)
    return "'" + std::string((const char*)data, min<int64_t>(length, 200)) + "'";
  std::string text;
  for (int64_t index = 0; index < min<int64_t>(length, 16); ++index)
    text += (index ? ", " : "") + number_text(number(index));
  return length == 1 ? text : "[" + text + (length > 16 ? ", ...]" : "]");
}

Fields::Fields(const FerruleCreator& definition, const FerruleField* given, int count,
               const Fields* base)
    : constant_names_(base ? base->constant_names_ : FieldValue{FERRULE_TEXT, 0, ""}) {
  std::vector<const FerruleField*> supplied(definition.field_count);
  for (const FerruleField* field = given; given && field < given + count; ++field) {
    if (field->name && !strcmp(field->name, FERRULE_CONSTANT_INPUTS)) {
      constant_names_ = convert(constant_inputs_info, *field);
      continue;
    }
    int index = find_field(definition, field->name);
    if (supplied[index]) refuse(definition.fields[index], "is given twice");
    supplied[index] = field;
  }
  read_constant_inputs(definition);
  for (int index = 0; index < definition.field_count; ++index) {
    const FerruleFieldInfo& info = definition.fields[index];
    if (constant_position(index) >= 0) {
      if (supplied[index] && supplied[index]->length) refuse(info, "is also a constant input");
      values.push_back({info.type, 0, nullptr});
      continue;
    }
    bool is_inherited = !supplied[index] && base && base->constant_position(index) < 0;
    if (!supplied[index] && !is_inherited && info.required)
      refuse(info, std::string("(") + type_name(info.type) + ") is required, but is missing");
    FieldValue& value = values.emplace_back(
        is_inherited ? base->values[index]
                     : convert(info, supplied[index] ? *supplied[index] : info.default_value));
    value.choice = find_choice(info, value);
    serialized.push_back({info.name, value.data, value.length, value.type});
  }
  if (!constant_inputs.empty())
    serialized.push_back(
        {FERRULE_CONSTANT_INPUTS, constant_names_.data, constant_names_.length, FERRULE_TEXT});
}

void Fields::read_constant_inputs(const FerruleCreator& definition) {
  std::string names = (const char*)constant_names_.data;
  for (size_t start = 0, end; start < names.size(); start = end + 1) {
    end = min(names.find(',', start), names.size());
    int index = find_field(definition, names.substr(start, end - start).c_str());
    if (definition.fields[index].kind != FERRULE_FIELD_ARRAY || constant_position(index) >= 0)
      refuse(definition.fields[index], "is named twice as a constant input, or is not an array");
    constant_inputs.push_back(index);
  }
  if (definition.input_count + constant_inputs.size() > FERRULE_MAX_TENSORS)
    refuse(constant_inputs_info, "makes more than 32 inputs");
}

int Fields::constant_position(int field) const {
  for (size_t position = 0; position < constant_inputs.size(); ++position)
    if (constant_inputs[position] == field) return int(position);
  return -1;
}

}  // namespace fr
