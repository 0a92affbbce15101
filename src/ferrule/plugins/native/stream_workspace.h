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
    GpuContext* context = known_context();
    // A graph is replayed on any stream, so it needs memory of its own.
    if (bytes > capacity || !context || may_be_capturing(stream) || driver.stream_id(stream, &id))
      return nullptr;
    Kept* found = nullptr;
    for (Kept& kept : all_)
      if (kept.context == context && kept.stream_id == id) found = &kept;
    for (Kept* kept = all_; !found && kept < all_ + most_streams; ++kept) {
      if (kept->data && (kept->is_held || kept->context->is_alive())) continue;
      void* data;
      if (allocate(nullptr, device, capacity, &data)) return nullptr;
      *(found = kept) = {data, context, id};
    }
    // One that is held is another thread's, whose launches would mix with ours.
    if (!found || found->is_held) return nullptr;
    found->is_held = true;
    return (held_ = found)->data;
  }

 private:
  static constexpr int64_t capacity = 1 << 20;
  static constexpr int most_streams = 16;

  struct Kept {
    void* data;
    GpuContext* context;
    uint64_t stream_id;
    bool is_held;
  };
  static inline Kept all_[most_streams];  // For the first that ask, until their context dies.
  Kept* held_ = nullptr;
};

}  // namespace fr
