// The structures of DLPack 1.
#pragma once

#include "python.h"

namespace fr::dlpack {

enum DeviceType { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };
constexpr uint64_t read_only_flag = 1;

struct Type {
  uint8_t code, bits;
  uint16_t lanes;
};

inline Type type_of(int type) {
  return {uint8_t(type_table[type].dlpack_code), uint8_t(type_table[type].bits), 1};
}

// FERRULE_ABSENT for one that Ferrule does not have.
inline int find_type(Type type) {
  for (int each = 1; each < type_count && type.lanes == 1; ++each)
    if (type_table[each].dlpack_code == type.code && type_table[each].bits == type.bits) return each;
  return FERRULE_ABSENT;
}

struct Tensor {
  void* data;
  FerruleDevice device;
  int32_t rank;
  Type type;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Managed {
  Tensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct Versioned {
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

// What a type offers as `__dlpack_c_exchange_api__`, to be read without running Python.
struct ExchangeApi {
  uint32_t major, minor;
  ExchangeApi* previous;
  int (*allocate)(Tensor* prototype, Versioned** out, void* context,
                  void (*set_error)(void* context, const char* kind, const char* text));
  int (*managed_from_object)(void* object, Versioned** out);
  int (*managed_to_object)(Versioned*, void** object);
  int (*view_of_object)(void* object, Tensor* out);
  int (*current_stream)(int device_type, int32_t index, void** stream);
};

}  // namespace fr::dlpack
