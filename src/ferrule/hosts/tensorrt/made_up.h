// Tensors with made-up contents, on which tactics are timed.
#pragma once

#include <deque>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

// It may be used while the caller's stream is being captured.
class MadeUpData {
 public:
  explicit MadeUpData(FerruleDevice device) : device_(device) {
    if (device.kind == FERRULE_CPU) return;
    DeviceScope scope(device);
    check(scope.status);
    constexpr unsigned non_blocking = 1;
    check(checked(driver.create_stream(&stream_, non_blocking), "creating a stream"));
  }
  ~MadeUpData() {
    if (stream_) driver.destroy_stream(stream_);
  }
  MadeUpData(const MadeUpData&) = delete;

  // Null on the CPU.
  void* stream() const { return stream_; }
  void wait() const {
    if (stream_) check(checked(driver.synchronize_stream(stream_), "timing a tactic"));
  }

  // The memory lasts as long as this object.
  void* allocate(int64_t bytes) {
    if (!bytes) return nullptr;
    DeviceScope scope(device_);
    OutsideCapture relaxed(scope);
    return memory_.emplace_back(nullptr, device_, bytes).data;
  }

  // Memory for a tensor of this type and shape, whose element i is `value(i)`.
  template <class Value>
  void* make(const FerruleTensor& like, Value value) {
    int64_t count = element_count(like), bytes = byte_count(like);
    void* data = allocate(bytes);
    if (!data) return nullptr;
    with_type(like.type, [&](auto zero) {
      auto values = std::make_unique<decltype(zero)[]>(count);
      for (int64_t i = 0; i < count; ++i) values[i] = cast<decltype(zero)>(value(i));
      copy(device_, data, values.get(), bytes, stream_);
      wait();
    });
    return data;
  }

 private:
  FerruleDevice device_;
  void* stream_ = nullptr;
  std::deque<Memory> memory_;
};

}  // namespace fr::tensorrt
