#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

namespace fr {
namespace {

pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
Mutex* first_mutex;

}  // namespace

Mutex::Mutex() {
  static pthread_once_t registered = PTHREAD_ONCE_INIT;
  pthread_once(&registered, [] {
    auto lock_all = [] {
      pthread_mutex_lock(&list_mutex);
      for (Mutex* each = first_mutex; each; each = each->next_) each->lock();
    };
    auto unlock_all = [] {
      for (Mutex* each = first_mutex; each; each = each->next_) each->unlock();
      pthread_mutex_unlock(&list_mutex);
    };
    pthread_atfork(lock_all, unlock_all, unlock_all);
  });
  Lock lock(list_mutex);
  if ((next_ = first_mutex)) next_->link_ = &next_;
  *(link_ = &first_mutex) = this;
}

Mutex::~Mutex() {
  Lock lock(list_mutex);
  if ((*link_ = next_)) next_->link_ = link_;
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
