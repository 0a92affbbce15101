// Reading size tensors on the host.
#pragma once

#include <string.h>

#include "runtime/native/driver.h"

namespace fr {

inline int64_t integer_at(const void* address, int type) {
  if (type == FERRULE_INT64) return *(const int64_t*)address;
  int32_t narrow;
  return memcpy(&narrow, address, sizeof narrow), narrow;
}

// Host memory in which the sizes of one call arrive from a GPU.
class Mirrors {
 public:
  explicit Mirrors(FerruleCall& call) : call_(call) {}
  ~Mirrors() {
    // After a failure, a kernel may be about to write to what another call would be given next.
    if (unread_) driver.synchronize_stream(call_.stream);
    for (uint32_t rest = held_; rest; rest &= rest - 1)
      release_fault_slot((FaultSlot*)places_[ctz(rest)]);
  }

  int open(uint32_t size_tensors) {
    for (uint32_t rest = size_tensors; rest; rest &= rest - 1) {
      FaultSlot* word;
      FR_TRY(acquire_fault_slot(&word));
      *(places_[ctz(rest)] = (volatile int64_t*)word) = unwritten;
      unread_ = held_ |= 1u << ctz(rest);
    }
    call_.mirrors = places_;
    return FERRULE_OK;
  }

  // Waits for the stream. A copy takes longer than a small kernel, so it is the last resort.
  int read(uint32_t which, int64_t* sizes) {
    const uint32_t copied = which & ~call_.mirrored;
    for (uint32_t rest = copied; rest; rest &= rest - 1) {
      const FerruleTensor& size = call_.outputs[ctz(rest)];
      FR_TRY(checked(
          driver.copy((void*)places_[ctz(rest)], size.data, type_bytes(size.type), call_.stream),
          "reading a size"));
    }
    FR_TRY(checked(driver.synchronize_stream(call_.stream), "waiting for a size"));
    unread_ &= ~which;
    for (; which; which &= which - 1) {
      const int index = ctz(which);
      const int type = copied >> index & 1 ? call_.outputs[index].type : FERRULE_INT64;
      sizes[index] = integer_at((const void*)places_[index], type);
    }
    return FERRULE_OK;
  }

 private:
  static constexpr int64_t unwritten = -1;  // No size is negative, so `infer` refuses it.

  FerruleCall& call_;
  volatile int64_t* places_[FERRULE_MAX_TENSORS] = {};
  uint32_t held_ = 0, unread_ = 0;
};

}  // namespace fr
