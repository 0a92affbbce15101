// Printing, time, and passing arguments to a user's own CUDA code.
#pragma once

#include "ferrule/numbers.h"

#ifndef __CUDACC__
// Declared under names of our own, since including the C library's headers slows every compile.
extern "C" int fr_flush(void* stream) asm("fflush");
extern "C" int fr_read_clock(int clock, int64_t* seconds_and_nanoseconds) asm("clock_gettime");
#endif

namespace fr {

// Converts to a pointer of any type. It stands for types that CUDA has other names for.
template <class Void> struct AnyPointer {
  Void* address;
  template <class T> FR_INLINE operator T*() const { return static_cast<T*>(address); }
};

// One fact of each part of a variadic input, as a kernel's parameter.
struct PartTable {
  int64_t of[32];
};

// Lets a host read a size tensor's value from its own memory, if it has given an address.
FR_INLINE void mirror_size(uint64_t address, int64_t size) {
  if (address) *(volatile int64_t*)address = size;
}

#ifndef __CUDACC__

template <class... Arguments> FR_INLINE void print(const char* format, Arguments... arguments) {
  __builtin_printf(format, arguments...);
  fr_flush(nullptr);
}

inline int64_t nanoseconds() {
  constexpr int monotonic = 1;
  int64_t time[2];
  fr_read_clock(monotonic, time);
  return time[0] * 1000000000 + time[1];
}

#endif

}  // namespace fr
