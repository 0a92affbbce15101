// A context's workspace, for when the engine has too little.
//
// TensorRT asks for the size only while it builds. A newer library, or a GPU with more
// multiprocessors, may need more.
#pragma once

#include <deque>

#include "hosts/tensorrt/types.h"

namespace fr::tensorrt {

class OwnWorkspace {
 public:
  bool is_unused() const { return blocks_.empty(); }

  // A CUDA graph may hold an earlier block, so all are kept. Doubling bounds their sum.
  void give_to(FerruleCall& call, int64_t bytes) {
    if (bytes > bytes_) {
      bytes = std::max(bytes, 2 * bytes_);
      blocks_.emplace_back(nullptr, call.device, bytes);
      bytes_ = bytes;
    }
    call.workspace = blocks_.back().data;
    call.workspace_bytes = bytes_;
  }

 private:
  std::deque<Memory> blocks_;
  int64_t bytes_ = 0;  // Of the last.
};

}  // namespace fr::tensorrt
