// The values of a plugin's fields, checked and converted to their declared types.
#pragma once

#include "definition.h"

namespace fr {

// Memory on a device, from a host's allocator or our own.
class Memory {
 public:
  Memory(const FerruleHost* host, FerruleDevice device, int64_t bytes)
      : host_(host ? *host : FerruleHost{}), device_(device) {
    check(DeviceScope(device).context(&context_));
    check(allocate(&host_, device, bytes, &data));
  }
  ~Memory() { release(&host_, device_, context_, data); }
  Memory(const Memory&) = delete;

  void* data;

 private:
  FerruleHost host_;
  FerruleDevice device_;
  GpuContext* context_;
};

struct FieldValue {
  int type;
  int64_t length;
  const void* data;               // A text also has a final zero.
  std::shared_ptr<Memory> owner;  // Null when the data is borrowed.
  int choice = -1;

  long double number(int64_t index) const;
  std::string shown() const;
};

struct Fields {
  // Makes the fields from `given`, taking the others from `base` or, without one, their defaults.
  Fields(const FerruleCreator&, const FerruleField* given, int count, const Fields* base);

  std::vector<FieldValue> values;
  std::vector<int> constant_inputs;  // The fields that arrive as inputs instead.
  std::vector<FerruleField> serialized;

  // The position of a field among the constant inputs, or -1.
  int constant_position(int field) const;

 private:
  void read_constant_inputs(const FerruleCreator&);
  FieldValue constant_names_;
};

}  // namespace fr
