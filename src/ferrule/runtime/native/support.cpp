#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

namespace fr {
namespace {

pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
Mutex* first_mutex;

}  // namespace

Mutex::Mutex(bool delays_fork) : delays_fork_(delays_fork) {
  reset();
  static pthread_once_t registered = PTHREAD_ONCE_INIT;
  pthread_once(&registered, [] {
    auto before = [] {
      pthread_mutex_lock(&list_mutex);
      for (Mutex* each = first_mutex; each; each = each->next_)
        if (each->delays_fork_) each->lock();
    };
    auto in_parent = [] {
      for (Mutex* each = first_mutex; each; each = each->next_)
        if (each->delays_fork_) each->unlock();
      pthread_mutex_unlock(&list_mutex);
    };
    auto in_child = [] {
      for (Mutex* each = first_mutex; each; each = each->next_) {
        each->was_abandoned_ |= !each->delays_fork_ && pthread_mutex_trylock(&each->mutex_);
        each->reset();
      }
      pthread_mutex_unlock(&list_mutex);
    };
    pthread_atfork(before, in_parent, in_child);
  });
  Lock lock(list_mutex);
  if ((next_ = first_mutex)) next_->link_ = &next_;
  *(link_ = &first_mutex) = this;
}

Mutex::~Mutex() {
  Lock lock(list_mutex);
  if ((*link_ = next_)) next_->link_ = link_;
}

void Mutex::reset() {
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  if (!delays_fork_) pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_ERRORCHECK);
  pthread_mutex_init(&mutex_, &kind);
}

int LongMutex::lock(const FerruleInterrupt* interrupt) {
  while (true) {
    timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    if ((soon.tv_nsec += 50'000'000) >= 1'000'000'000) soon = {soon.tv_sec + 1, 0};
    const int result = pthread_mutex_timedlock(&inner_.mutex_, &soon);
    if (!result) return FERRULE_OK;
    if (result != ETIMEDOUT)
      return fail(FERRULE_BAD_ARGUMENT, "this thread is already in the middle of the same call");
    if (interrupt && interrupt->must_stop(interrupt->context))
      return fail(FERRULE_INTERRUPTED, "the call was interrupted");
  }
}

char* error_text() {
  static __thread char text[message_bytes];
  return text;
}

int fail(int status, const char* format, ...) {
  char text[message_bytes];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(error_text(), text);
  return status;
}

ShortText shape_text(const int64_t* shape, int rank) {
  ShortText result{"("};
  char* end = result.text + 1;
  for (int axis = 0; axis < rank && axis < FERRULE_MAX_RANK; ++axis)
    end += snprintf(end, 24, axis ? ", %lld" : "%lld", (long long)shape[axis]);
  strcpy(end, rank == 1 ? ",)" : ")");
  return result;
}

ShortText device_text(FerruleDevice device) {
  ShortText result{"cpu"};
  if (device.kind != FERRULE_CPU)
    snprintf(result.text, sizeof result.text, "cuda:%d", device.index);
  return result;
}

int64_t element_count(const FerruleTensor& tensor) {
  // Empty axes are skipped, so that any product of the other extents is in range too.
  int64_t total = 1;
  bool is_empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t extent = tensor.shape[axis];
    is_empty |= extent == 0;
    if (extent < 0 || __builtin_mul_overflow(total, extent ? extent : 1, &total)) return -1;
  }
  return total > max_elements ? -1 : is_empty ? 0 : total;
}

}  // namespace fr
