// How a kernel reports a failure without stopping the device.
#pragma once

#include "ferrule/numbers.h"

namespace fr {

struct Faults {
  static constexpr int entry_bytes = 16;  // sizeof(FerruleFault)

  volatile uint64_t* slot;  // Host memory that the device can write.
  uint64_t table;           // The host address of the program's FerruleFault entries.

  FR_INLINE void report(int index) const { *slot = table + index * entry_bytes; }
};

}  // namespace fr
