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

// In the order of FerruleType, from 1.
constexpr Type types[] = {{6, 8, 1},  {0, 8, 1},  {0, 16, 1}, {0, 32, 1}, {0, 64, 1},
                          {1, 8, 1},  {1, 16, 1}, {1, 32, 1}, {1, 64, 1}, {2, 16, 1},
                          {4, 16, 1}, {2, 32, 1}, {2, 64, 1}, {10, 8, 1}, {12, 8, 1}};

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
