// Small workspaces that stay with a stream, since allocating one takes nearly as long as a launch.
#pragma once

#include "runtime/native/driver.h"

namespace fr {

// A call's launches end before those of the next call on its stream use the memory, so one call
// after another can have it. A GPU must be current, and the GIL held.
class StreamWorkspace {
 public:
  StreamWorkspace() = default;
  StreamWorkspace(const StreamWorkspace&) = delete;
  ~StreamWorkspace() {
    if (held_) held_->is_held = false;
  }

  // Null if the caller must allocate instead.
  void* borrow(FerruleDevice device, Handle stream, int64_t bytes) {
    uint64_t id;  // Unlike a handle, it is never given to another stream.
    // A graph is replayed on any stream, so it needs memory of its own.
    if (bytes > capacity || may_be_capturing(stream) || driver.stream_id(stream, &id))
      return nullptr;
    for (Kept& kept : all_) {
      if (!kept.data) {
        void* data;
        if (allocate(nullptr, device, capacity, &data)) return nullptr;
        kept = {data, device, id};
      }
      if (kept.stream_id != id || !same_device(kept.device, device)) continue;
      if (kept.is_held) return nullptr;  // By another thread, whose launches would mix with ours.
      kept.is_held = true;
      return (held_ = &kept)->data;
    }
    return nullptr;
  }

 private:
  static constexpr int64_t capacity = 1 << 20;

  struct Kept {
    void* data;
    FerruleDevice device;
    uint64_t stream_id;
    bool is_held;
  };
  static inline Kept all_[16];  // For the first streams that ask. Never freed.
  Kept* held_ = nullptr;
};

}  // namespace fr
