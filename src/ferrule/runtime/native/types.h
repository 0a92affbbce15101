// What native code knows of each FerruleType, from the table in ir/types.def.
#pragma once

#include "ferrule/abi.h"
#include "ferrule/numbers.h"

namespace fr {

enum class TypeKind { none, bool_, int_, uint_, float_ };

struct TypeFacts {
  const char* name;
  TypeKind kind;
  int bits;
  int dlpack_code, onnx_code;
};

// By FerruleType.
inline constexpr TypeFacts type_table[] = {
    {"nothing"},
#define FR_TYPE(code, name, Cpp, kind, bits, mantissa, largest, dlpack, onnx) \
  {#name, TypeKind::kind##_, bits, dlpack, onnx},
#include "ir/types.def"
#undef FR_TYPE
};
constexpr int type_count = sizeof type_table / sizeof *type_table;

constexpr TypeFacts type_facts(int type) {
  if (type >= 0 && type < type_count) return type_table[type];
  return type == FERRULE_TEXT ? TypeFacts{"text", TypeKind::none, 8} : TypeFacts{"an unknown type"};
}
constexpr const char* type_name(int type) { return type_facts(type).name; }
constexpr bool is_float_type(int type) { return type_facts(type).kind == TypeKind::float_; }

// The size of `count` packed elements, which is 0 for an unknown type.
constexpr int64_t type_bytes(int type, int64_t count = 1) {
  return (count * type_facts(type).bits + 7) >> 3;
}

// Calls `visit` with a zero of the type, or with a byte for text.
template <class Visit>
auto with_type(int type, Visit visit) {
  switch (type) {
#define FR_TYPE(code, name, Cpp, ...) \
  case code:                          \
    return visit(Cpp{});
#include "ir/types.def"
#undef FR_TYPE
    default:
      return visit(uint8_t{});
  }
}

}  // namespace fr
