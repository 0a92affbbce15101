// Error text, and facts about tensors. The runtime avoids the C++ library, to compile quickly.
#pragma once

#include <pthread.h>
#include <string.h>

#include "ferrule/frame.h"
#include "types.h"

// Shared between Ferrule's own libraries in Python. An export hides these again when it links.
#define FR_API __attribute__((visibility("default")))

namespace fr {

FR_API char* error_text();
// Sets the calling thread's error text, and returns `status`. The arguments may include the old
// text.
FR_API int fail(int status, const char* format, ...) __attribute__((cold, format(printf, 2, 3)));

struct ShortText {
  char text[208];
};
FR_API ShortText shape_text(const int64_t* shape, int rank);
FR_API ShortText device_text(FerruleDevice);

constexpr int max_cpu_threads = 256;
constexpr int64_t max_elements = int64_t(1) << 48;
// -1 when an extent is negative, or the tensor is larger than any can be.
FR_API int64_t element_count(const FerruleTensor&);
inline int64_t byte_count(const FerruleTensor& tensor) {
  return type_bytes(tensor.type, element_count(tensor));
}

inline bool same_shape(const FerruleTensor& a, const FerruleTensor& b) {
  return a.rank == b.rank && !memcmp(a.shape, b.shape, a.rank * sizeof(int64_t));
}

inline bool same_device(FerruleDevice a, FerruleDevice b) {
  return a.kind == b.kind && (a.kind == FERRULE_CPU || a.index == b.index);
}

inline const FerruleInterrupt* interrupt_of(const FerruleCall& call) {
  return (const FerruleInterrupt*)ferrule_extension(call.extensions, FERRULE_EXTENSION_INTERRUPT);
}

// A mutex that `fork` waits for, so that a child finds it free and what it guards whole. A thread
// that holds one must not lock, make or destroy another, nor wait for Python.
class FR_API Mutex {
 public:
  Mutex() : Mutex(true) {}
  ~Mutex();
  Mutex(const Mutex&) = delete;
  void lock() { pthread_mutex_lock(&mutex_); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  friend class LongMutex;
  explicit Mutex(bool delays_fork);
  void reset();

  pthread_mutex_t mutex_;
  const bool delays_fork_;
  bool was_abandoned_ = false;
  Mutex *next_, **link_;  // In the list of them all. `link_` is what points to this one.
};

// A mutex for work that may be long, or run Python. `fork` does not wait, and frees it in the child.
class FR_API LongMutex {
 public:
  bool try_lock() { return !pthread_mutex_trylock(&inner_.mutex_); }
  // Fails if `interrupt` says to stop, or if a signal's handler has come back into the same work.
  int lock(const FerruleInterrupt* interrupt);
  void unlock() { inner_.unlock(); }
  // True once, for the first holder after a `fork` that left what it guards half changed.
  bool take_abandoned() { return inner_.was_abandoned_ && !(inner_.was_abandoned_ = false); }

 private:
  Mutex inner_{false};
};

class Lock {
 public:
  explicit Lock(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  ~Lock() { pthread_mutex_unlock(&mutex_); }
  Lock(const Lock&) = delete;

 private:
  pthread_mutex_t& mutex_;
};

}  // namespace fr

#define FR_TRY(call)                              \
  do {                                            \
    if (int fr_status = (call)) return fr_status; \
  } while (0)
